"""Runs a stand-in and vLLM's own kernel on the same live arguments, and notes any difference."""

import functools

import torch

from vllm_logits.cpu import stand_ins

# Triton's interpreter cannot run these two originals. The first stand-in is vLLM's own torch code.
NOT_INTERPRETABLE = ("apply_top_k_top_p", "get_num_nans")


class Comparison:
    def __init__(self):
        self.calls, self.differences = {}, []
        for name, stand_in in stand_ins.install().items():
            if not name.endswith(NOT_INTERPRETABLE):
                self.calls[name] = 0
                stand_in.run = functools.partial(self._compare, name, stand_in, stand_in.run)

    def report(self):
        return self.calls, self.differences

    def _compare(self, name, stand_in, run, grid, *args, **kwargs):
        tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        before = [tensor.clone() for tensor in tensors]
        original = stand_in.original if grid is None else stand_in.original[grid]
        want = _snapshot((original(*args, **kwargs), tensors))
        for tensor, saved in zip(tensors, before, strict=True):
            tensor.copy_(saved)
        if name.partition(":")[2].startswith("BlockTables"):  # these write into their owner
            for table in (*args[0].input_block_tables, args[0].slot_mappings):
                table.fill_(-7)
        result = run(grid, *args, **kwargs)
        got = _snapshot((result, tensors))
        if name.endswith("gather_block_tables"):  # the original leaves stale ids past the end
            want = [w * (g != 0) for w, g in zip(want, got, strict=True)]
        if name.endswith("_ranks_kernel"):  # for a logit of -inf, the original counts its padding
            want[0].clamp_(max=args[1].shape[1])
        self.calls[name] += 1
        try:
            torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-6, equal_nan=True)
        except AssertionError as error:
            self.differences.append(f"{name}: {error}")
        return result


def _snapshot(value):
    if isinstance(value, torch.Tensor):
        return [value.clone()]
    return [t for item in value for t in _snapshot(item)] if isinstance(value, tuple | list) else []
