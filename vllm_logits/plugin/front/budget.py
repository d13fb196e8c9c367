"""How large results can get, and whether the host can hold them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_logits.logits import dtype_name
from vllm_logits.memory import available_bytes, format_bytes
from vllm_logits.params import OptionError
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec
from vllm_logits.views import Column

_ALWAYS_FITS = 32 << 20  # not worth asking the system about
_OPTION_OF = {
    "dense": "dense",
    "top_ids": "top_k",
    "top_logits": "top_k",
    "gathered": "gather",
    "sample_ids": "sample",
    "pooled": "max_pool",
    "hidden": "hidden",
}

Asked = Sequence[tuple[Spec, int]]  # each request's spec and its `n`


class Cost(NamedTuple):
    """One array of one part, at its largest."""

    part: str
    array: str
    column: Column
    rows: int

    @property
    def bytes(self) -> int:
        return self.rows * self.column.row_bytes


def costs(asked: Asked) -> list[Cost]:
    rows: Counter[tuple[str, str, Column]] = Counter()
    for spec, n in asked:
        for part in spec.views:
            copies = 1 + (part == spec.legacy_part) if part in PROMPT_PARTS else n
            for array, column in spec.columns(part).items():
                rows[part, array, column] += copies * len(spec.positions(part))
            if pooled := spec.pooled(part):
                rows[part, "pooled", pooled] += copies
    return [Cost(*key, count) for key, count in rows.items()]


def check_host_memory(asked: Asked, config: Any) -> None:
    arrays = costs(asked)
    total = sum(cost.bytes for cost in arrays)
    if total <= _ALWAYS_FITS:
        return
    # One step's rows are on their way from the worker while the earlier ones are held.
    step = config.scheduler_config.max_num_batched_tokens
    in_transit = sum(min(cost.rows, step) * cost.column.row_bytes for cost in arrays)
    if total + in_transit > (available := available_bytes()):
        raise too_large(
            arrays,
            f"with the rest of the results and their copy in transit that is "
            f"{format_bytes(total + in_transit)}, but the host has {format_bytes(available)} free",
            "send fewer prompts at a time",
        )


def too_large(arrays: list[Cost], limit: str, way_out: str) -> OptionError:
    """Blames the largest array."""
    largest = max(arrays, key=lambda cost: cost.bytes)
    option = f"logits.{largest.part}"
    if largest.array in _OPTION_OF:
        option += f".{_OPTION_OF[largest.array]}"
    shape = "".join(f" x {size:,}" for size in largest.column.shape)
    fewer_rows = "set start" if largest.part in PROMPT_PARTS else "lower max_tokens or n"
    return OptionError(
        "logits.in_prompt_logprobs" if largest.part == "legacy" else option,
        f"needs {format_bytes(largest.bytes)} ({largest.rows:,} rows{shape} x "
        f"{dtype_name(largest.column.dtype)}); {limit}. "
        f"Ask for {'top_k or hidden' if largest.array == 'dense' else 'less'}, {fewer_rows}, "
        f"or {way_out}.",
    )
