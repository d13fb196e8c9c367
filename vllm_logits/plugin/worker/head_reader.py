"""In a worker: finds the model's head by watching it run, and answers `Head.from_llm`.

Every last-stage rank must make these calls together.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits import fingerprint
from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.logits import dtype_name
from vllm_logits.plugin.worker import weights
from vllm_logits.plugin.worker.ranks import from_all


class _Unreadable(Exception):
    pass


@dataclass
class _Shard:
    """This rank's rows of the head, without padding."""

    first_id: int
    weight: torch.Tensor
    bias: torch.Tensor | None
    facts: dict[str, Any]


def current_id(runner: Any) -> str:
    """The name that goes with hidden states. Finding it reads the head once for each update."""
    version, name = getattr(runner, "_logits_head_id", (None, ""))
    if version != weights.loads():
        from vllm.utils.gpu_sync_debug import gpu_sync_allowed

        with gpu_sync_allowed():
            name = _describe(runner).get("id", fingerprint.UNKNOWN)
    return name


@torch.inference_mode()
def answer(worker: Any, question: str, *args: Any) -> Any:
    """A method of every worker, which `collective_rpc` calls by name."""
    runner = worker.model_runner
    if not runner.is_last_pp_rank:
        return None
    questions: dict[str, Callable[..., Any]] = {
        "describe": _describe,
        "rows": _rows,
        "apply": _apply,
    }
    return questions[question](runner, *args)


def _describe(runner: Any) -> dict[str, Any]:
    own: dict[str, Any]
    try:
        shard = _find(runner)
        span = shard.first_id, len(shard.weight)
        checksum = fingerprint.checksum(shard.weight, shard.bias, shard.first_id)
        own = {"facts": shard.facts, "part": (*span, checksum)}
    except Exception as error:  # which, in the middle of a step, would kill the engine
        own = {"facts": {"problem": str(error) if isinstance(error, _Unreadable) else repr(error)}}
    ranks = from_all(own)
    facts = ranks[0]["facts"]
    if any(rank["facts"] != facts for rank in ranks):
        facts = {"problem": "the ranks disagree about it"}
    if "problem" not in facts:
        parts = {rank["part"] for rank in ranks}  # a set, since each rank may hold the whole
        if sum(rows for _, rows, _ in parts) != facts["shape"][0]:
            facts = {"problem": "the ranks' rows do not make up one vocabulary"}
        else:
            total = sum(checksum for *_, checksum in parts)
            name = fingerprint.head_id(total, facts["shape"], facts["soft_cap"], facts["scale"])
            facts = facts | {"id": name}
    runner._logits_head_id = weights.loads(), facts.get("id", fingerprint.UNKNOWN)
    return facts


def _rows(runner: Any, first: int, stop: int) -> list[Any]:
    shard, pieces = _find(runner), []
    first, stop = max(first, shard.first_id), min(stop, shard.first_id + len(shard.weight))
    if first < stop:
        rows = slice(first - shard.first_id, stop - shard.first_id)
        bias = None if shard.bias is None else _bytes(shard.bias[rows].to(shard.weight.dtype))
        pieces.append((first, stop, _bytes(shard.weight[rows]), bias))
    if runner.parallel_config.distributed_executor_backend == "external_launcher":
        # There, each rank asks only itself.
        return [piece for each in from_all(pieces) for piece in each]
    return pieces


def _apply(runner: Any, hidden: list[list[float]]) -> bytes | None:
    logits = runner.model.compute_logits(torch.tensor(hidden).to(runner.device, runner.dtype))
    return None if logits is None else _bytes(logits.float())


def _find(runner: Any) -> _Shard:
    """Whatever `compute_logits` hands to vLLM's `LogitsProcessor` is the head."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    if any(type(module).__name__ == "LogitsProcessorWithLoRA" for module in runner.model.modules()):
        raise _Unreadable("LoRA may adapt it for each request")
    calls = []

    class Found(Exception):
        pass

    def watch(processor: Any, args: Any, kwargs: Any) -> None:
        calls.append(
            (processor, inspect.signature(processor.forward).bind(*args, **kwargs).arguments)
        )
        raise Found  # the product itself is not needed

    processors = (m for m in runner.model.modules() if isinstance(m, LogitsProcessor))
    hooks = [
        processor.register_forward_pre_hook(watch, with_kwargs=True) for processor in processors
    ]
    try:
        width = runner.model_config.get_hidden_size()
        runner.model.compute_logits(torch.zeros(1, width, dtype=runner.dtype, device=runner.device))
    except Found:
        pass
    finally:
        for hook in hooks:
            hook.remove()
    if not calls or calls[0][0].logits_as_input:
        raise _Unreadable("the model does not compute its logits with vLLM's LogitsProcessor")

    [(processor, arguments)] = calls
    layer, bias = arguments["lm_head"], arguments.get("embedding_bias")
    weight = getattr(layer, "weight", None)
    if (
        weight is None
        or weight.ndim != 2
        or weight.dtype not in VALUE_DTYPES.values()
        or not weight.numel()
    ):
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
    return _Shard(first_id, weight[:rows], None if bias is None else bias[:rows], facts)


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().contiguous().cpu().view(torch.uint8).numpy().tobytes()
