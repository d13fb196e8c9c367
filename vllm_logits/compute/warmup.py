"""What an engine does as it starts, so that no step runs out of memory or compiles a kernel.

A step needs memory in two ways. Copies of the sampled rows are held while vLLM's own sampler runs,
so they come on top of its peak: `held_bytes`. Chunks are computed after that, in memory which the
layers and the sampler have freed, so they need only show in the profiling run: `rehearse`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_logits.compute import chunks, plan, staging
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import cuda
from vllm_logits.compute.plan import Segment
from vllm_logits.compute.projection import OutputBuffer
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.options import View
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import ViewSpec

PROCESSED_ROWS_AT_ONCE = 128
_COSTLY_TOP_K = 2048  # too many for the Triton kernels, so that torch's temporaries count
_BYTES_PER_VALUE = 12  # of gather and sample: an id, the value, and the value in another dtype


class StepLimits(NamedTuple):
    """The most that one step can have. `drafts` is for each request."""

    tokens: int
    requests: int
    drafts: int

    @property
    def sampled_rows(self) -> int:
        return min(self.tokens, self.requests * (1 + self.drafts))


def held_bytes(limits: StepLimits, logits: Column, settings: Settings) -> int:
    # The row that a prompt's first token is drawn from may be wanted by two parts.
    raw = max(limits.sampled_rows, 2 * min(limits.requests, limits.tokens))
    # The processed rows, and the temporaries of those that are being copied.
    processed = limits.sampled_rows + 3 * min(limits.sampled_rows, PROCESSED_ROWS_AT_ONCE)
    size = raw * logits.row_bytes + processed * logits.shape[0] * 4
    if "dense" in settings.allowed_views:  # a source stays until its copy to the host is through
        size += min(staging.RING_BYTES, limits.tokens * logits.shape[0] * 4)
    return size


def bytes_of_values(vocab_size: int, settings: Settings) -> int:
    """What a chunk's top_k, gather and sample may take. Hold it through `rehearse`."""
    count = min(plan.CHUNK_VALUES, 3 * plan.chunk_rows(vocab_size) * settings.ids_per_row)
    return int(count) * _BYTES_PER_VALUE


def rehearse(
    head: Callable[[torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    shape: HeadShape,
    held: torch.Tensor,
    limits: StepLimits,
    settings: Settings,
    workspace: Workspace | None,
) -> Column | None:
    """Computes the costliest chunk that is allowed, of prompt rows and then of processed ones.

    Args:
        hidden: One row or more.
        held: `held_bytes` of memory.
        workspace: None on a rank that only takes part in the head's calls.

    Returns:
        The type of a row of the head's logits, on a rank that computes views.
    """
    most = plan.chunk_rows(shape.vocab_size)
    # One-token choices may have more rows than their prompt has tokens.
    prompt = _Rows(hidden, lambda count: head(hidden[:1].repeat(count, 1)))
    if workspace is None:
        chunks.join_head_calls(_costliest(most, shape, settings), prompt)
        return None
    row = Column(torch.float32, shape.logits.shape)
    processed = _Rows(
        hidden, lambda count: held[: count * row.row_bytes].view(row.dtype).view(count, -1).zero_()
    )
    errors: dict[int, Exception] = {}

    def run(source: _Rows, rows: int, own: HeadShape) -> Column | None:
        results = chunks.compute(
            _costliest(rows, own, settings), source, workspace, errors.__setitem__
        )
        if workspace.staging is not None:
            workspace.staging.land(workspace.staging.sent)
        return None if results is None else results.head.logits

    logits = run(prompt, most, shape)
    run(processed, min(most, limits.sampled_rows), shape._replace(logits=row))
    for error in errors.values():
        raise error
    return logits


def compile_kernels(logits: Column, device: torch.device, settings: Settings) -> None:
    """Compiles and checks every Triton kernel that an allowed view can launch."""
    largest = min(logits.shape[0], settings.ids_per_row) if "top_k" in settings.allowed_views else 0
    for dtype in {logits.dtype, torch.float32}:
        for top_k in cuda.top_k_classes(int(largest)):
            cuda.trusted(device, dtype, logits.shape[0], top_k)


def _costliest(rows: int, shape: HeadShape, settings: Settings) -> list[Segment]:
    """One row asks for nothing, so the others' are copied out of the chunk."""
    allowed, vocab_size = settings.allowed_views, shape.vocab_size
    top_k = int(min(_COSTLY_TOP_K, vocab_size, settings.ids_per_row))
    costly = View(
        dense="dense" in allowed,
        top_k=top_k if "top_k" in allowed else None,
        sample=1 if "sample" in allowed else None,
        max_pool="max_pool" in allowed,
        dtype="bfloat16" if shape.logits.dtype == torch.float32 else "float32",
    )
    counts = [(costly, max(1, rows - 1)), (View(), 1)][: min(2, rows)]
    return [Segment(ViewSpec.of(v, range(n), vocab_size), shape, 0, n, True) for v, n in counts]


class _Rows:
    """A `RowSource` whose values do not matter."""

    is_collective = True

    def __init__(self, hidden: torch.Tensor, logits: Callable[[int], torch.Tensor]) -> None:
        self.device, self.hidden_column = hidden.device, Column.of(hidden)
        self._hidden, self._logits = hidden, logits

    def logits(self, rows: slice, destination: OutputBuffer | None) -> torch.Tensor:
        return self._logits(rows.stop - rows.start)

    def hidden(self, rows: slice) -> torch.Tensor:
        return self._hidden[:1].repeat(rows.stop - rows.start, 1)

    def target_ids(self, rows: slice) -> torch.Tensor:
        return torch.zeros(rows.stop - rows.start, dtype=torch.int64, device=self.device)

    positions = target_ids
