"""Tensors in, tensors out, with no vLLM. The engine and `Head.view` both run `chunks.compute`.

What differs between requests is data for each row, so one pass serves any mix of views. Nothing
here waits for the device, except to check a newly compiled kernel.
"""
