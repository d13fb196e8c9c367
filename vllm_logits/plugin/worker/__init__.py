"""Code that runs in a worker process, beside the model.

`capture.py` wraps the model runner. It writes each new request's options into `slots.py`, and in
each step `selection.py` finds the wanted rows. `taps.py` passes vLLM's logits to `step.py`, which
reads rows through `batch_rows.py`, has `compute/` reduce them, and makes packets for `ipc/`.
`worker_state.py` holds what lasts between steps. `reserve.py` and `warmup.py` prepare the GPU.
`head_reader.py` and `weights.py` answer RPCs about the weights. With the setting `layers`,
`layer_taps.py` gets the states of the layers, and `norm_reader.py` finds the final norm for a lens.
"""
