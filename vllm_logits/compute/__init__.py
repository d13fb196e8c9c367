"""Computes views from tensors, without vLLM. The engine and `Head.view` both run `chunks.compute`.

Each row carries its own options as data, so the same tensor operations serve any mix of views.
Nothing here waits for the device, except to check a newly compiled kernel or if `staging` is full.
"""
