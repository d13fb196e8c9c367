"""A worker extension, for engines that tests cannot call into: rows with a top_k of 13 fail."""

import torch

from vllm_logits.compute import views

_apply_views = views.apply_views


def _failing(chunk, *args):
    if 13 in chunk.top.counts:
        raise torch.OutOfMemoryError("out of memory (simulated)")
    return _apply_views(chunk, *args)


views.apply_views = _failing


class Failing:
    pass
