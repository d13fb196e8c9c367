"""Finds the model's LM head by watching it run, and answers the RPCs of `head/fetch.py`.

These functions use collectives, so all ranks of the last pipeline stage must call them together.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits import fingerprint
from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.logits import dtype_name
from vllm_logits.plugin.ipc import weight_loads
from vllm_logits.plugin.ipc.packet import WeightIds
from vllm_logits.plugin.worker import layer_taps


class _Unreadable(Exception):
    """Says why the LM head cannot be read."""


class _HeadCalled(Exception):
    """Stops `compute_logits` at its `LogitsProcessor`, and holds that module and its arguments."""


@dataclass
class _HeadShard:
    """This rank's rows of the LM head, without padding: `weight` `[rows, H]`, `bias` `[rows]`."""

    first_id: int
    weight: torch.Tensor
    bias: torch.Tensor | None
    facts: dict[str, Any]


def current_ids(runner: Any) -> WeightIds:
    """Returns the fingerprints, which are computed anew after each load of weights."""
    if vars(runner).get("_logits_ids_at") != weight_loads.count:
        from vllm.utils.gpu_sync_debug import gpu_sync_allowed

        with gpu_sync_allowed():
            _describe(runner)
    return runner._logits_ids


@torch.inference_mode()
def read_head(worker: Any, query: str, *args: Any) -> Any:
    """Runs one query on this worker. Returns None on pipeline stages that have no LM head."""
    queries: dict[str, Any] = {"describe": _describe, "rows": _rows, "apply": _apply}
    queries["lens problem"] = layer_taps.lens_problem
    runner = worker.model_runner
    return queries[query](runner, *args) if runner.is_last_pp_rank else None


def _describe(runner: Any) -> dict[str, Any]:
    """Returns the LM head's properties and its `id`, or else the `problem` with reading it."""
    own: dict[str, Any]
    try:
        shard = _find(runner)
        span = shard.first_id, len(shard.weight)
        checksum = fingerprint.checksum(shard.weight, shard.bias, shard.first_id)
        own = {"facts": shard.facts, "part": (*span, checksum)}
    except Exception as error:  # This may run inside a step, where raising would kill the engine.
        own = {"facts": {"problem": str(error) if isinstance(error, _Unreadable) else repr(error)}}
    ranks = _all_gather(own)
    facts = ranks[0]["facts"]
    if any(rank["facts"] != facts for rank in ranks):
        facts = {"problem": "the ranks disagree about it"}
    if "problem" not in facts:
        parts = {rank["part"] for rank in ranks}  # A replicated head counts only once.
        if sum(rows for _, rows, _ in parts) != facts["shape"][0]:
            facts = {"problem": "the ranks' rows do not make up one vocabulary"}
        else:
            total = sum(checksum for *_, checksum in parts)
            name = fingerprint.head_id(total, facts["shape"], facts["soft_cap"], facts["scale"])
            facts = facts | {"id": name}
    if (taps := layer_taps.taps_of(runner)) is not None and taps.norm is not None:
        norm = taps.norm.read()
        facts = facts | {"norm": norm.to_json(), "norm_id": norm.id}
    runner._logits_ids = WeightIds(facts.get("id", fingerprint.UNKNOWN), facts.get("norm_id"))
    runner._logits_ids_at = weight_loads.count
    return facts


def _rows(runner: Any, first: int, stop: int) -> list[Any]:
    shard, pieces = _find(runner), []
    first, stop = max(first, shard.first_id), min(stop, shard.first_id + len(shard.weight))
    if first < stop:
        rows = slice(first - shard.first_id, stop - shard.first_id)
        bias = None if shard.bias is None else _bytes(shard.bias[rows].to(shard.weight.dtype))
        pieces.append((first, stop, _bytes(shard.weight[rows]), bias))
    if runner.parallel_config.distributed_executor_backend == "external_launcher":
        # Under torchrun an RPC reaches only the calling rank, so that rank gathers the rest.
        return [piece for each in _all_gather(pieces) for piece in each]
    return pieces


def _apply(runner: Any, hidden: list[list[float]]) -> bytes | None:
    logits = runner.model.compute_logits(torch.tensor(hidden).to(runner.device, runner.dtype))
    return None if logits is None else _bytes(logits.float())


def _find(runner: Any) -> _HeadShard:
    """Returns the layer that `compute_logits` passes to vLLM's `LogitsProcessor`: the LM head."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    if any(type(module).__name__ == "LogitsProcessorWithLoRA" for module in runner.model.modules()):
        raise _Unreadable("LoRA may adapt it for each request")

    def stop(module: Any, args: Any, kwargs: Any) -> None:
        raise _HeadCalled(module, inspect.signature(module.forward).bind(*args, **kwargs).arguments)

    modules = (m for m in runner.model.modules() if isinstance(m, LogitsProcessor))
    hooks = [module.register_forward_pre_hook(stop, with_kwargs=True) for module in modules]
    processor: Any = None
    try:
        width = runner.model_config.get_hidden_size()
        runner.model.compute_logits(torch.zeros(1, width, dtype=runner.dtype, device=runner.device))
    except _HeadCalled as call:
        processor, arguments = call.args
    finally:
        for hook in hooks:
            hook.remove()
    if processor is None or processor.logits_as_input:
        raise _Unreadable("the model does not compute its logits with vLLM's LogitsProcessor")

    layer, bias = arguments["lm_head"], arguments.get("embedding_bias")
    weight: Any = getattr(layer, "weight", None)
    is_matrix = weight is not None and weight.ndim == 2 and weight.numel()
    if not is_matrix or weight.dtype not in VALUE_DTYPES.values():
        raise _Unreadable("its weight is quantised or packed")
    first_id = layer.shard_indices.org_vocab_start_index
    rows = max(0, min(layer.shard_indices.org_vocab_end_index, processor.org_vocab_size) - first_id)
    facts = {
        "shape": [processor.org_vocab_size, weight.shape[1]],
        "dtype": dtype_name(weight.dtype),
        "head_dtype": dtype_name(processor.head_dtype or weight.dtype),
        "has_bias": bias is not None,
        "soft_cap": processor.soft_cap and float(processor.soft_cap),
        "scale": float(processor.scale),
    }
    return _HeadShard(first_id, weight[:rows], None if bias is None else bias[:rows], facts)


def _all_gather(own: Any) -> list[Any]:
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    gathered = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().contiguous().cpu().view(torch.uint8).numpy().tobytes()
