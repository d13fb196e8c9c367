"""Computes views from tensors, without vLLM. The engine and `Head.view` both run `chunks.compute`.

`segments` describes the wanted rows, `plan` cuts them into chunks, and `chunks` runs the LM head on
each. `views` then applies the `kernels`, and `results` copies their arrays to the host.

Each row carries its own options as data, so the same tensor operations serve any mix of views.
Nothing here waits for the device, except to check a newly compiled kernel or if `staging` is full.
"""
