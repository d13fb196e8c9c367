"""The distillation loss from hidden states, with the LM heads run on a chunk of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from vllm_logits.checks import refuse
from vllm_logits.logits import HEAD_ID_TAG, Logits
from vllm_logits.transforms.divergences import check_loss_options, distillation_loss, reduced
from vllm_logits.transforms.known import Ids, Source, shape_of

LmHead = Callable[[torch.Tensor], torch.Tensor]

_CHUNK_ROWS = 256
# On a CPU, the divergence takes a chunk in pieces of about this many logits, which stay in cache.
_CPU_PIECE_LOGITS = 1 << 20


def linear_distillation_loss(
    student_hidden: torch.Tensor,
    student_head: LmHead,
    teacher: Source,
    teacher_head: LmHead | None = None,
    beta: float = 0.0,
    reduction: str = "mean",
    ids: Ids | None = None,
) -> torch.Tensor:
    """Returns `distillation_loss(student_head(student_hidden), teacher)`, in bounded memory.

    Only one chunk's logits exist at a time, and the backward pass computes them again. No gradient
    reaches the teacher. `beta`, `reduction` and `ids` are those of `distillation_loss`.

    Args:
        student_hidden: `[R, H]`, the input of the student's LM head at the teacher's `positions`.
        student_head: Maps `[r, H]` states to `[r, V]` logits, as `model.lm_head` does.
        teacher: A result or a tensor with hidden states, or whatever `distillation_loss` takes.
        teacher_head: The `Head` that turns the teacher's hidden states into logits.
    """
    check_loss_options(beta, reduction)
    if not callable(student_head):
        refuse("student_head", "a function of hidden states, such as model.lm_head", student_head)
    if not isinstance(student_hidden, torch.Tensor) or student_hidden.ndim < 2:
        refuse("student_hidden", "a tensor of shape [rows, hidden size]", student_hidden)
    if list(student_hidden.shape[:-1]) != shape_of(teacher)[:-1]:
        raise ValueError(
            f"The student's hidden states have shape {list(student_hidden.shape)}, but the teacher "
            f"has {shape_of(teacher)[:-1]} rows. Give the student's rows at its `positions`."
        )
    hidden, rows = student_hidden.flatten(0, -2), _as_result(teacher, teacher_head)
    head = None if rows.hidden is None else teacher_head
    index = None if ids is None else torch.as_tensor(ids)
    if index is not None and index.ndim > 1 and len(index) != len(hidden):
        refuse("ids", f"one list, or one for each of the {len(hidden)} rows", list(index.shape))

    def losses_of(own: slice) -> torch.Tensor:
        chunk = _Chunk(rows[own], head, beta, _ids_of(index, own))
        return checkpoint(
            lambda x: _Losses.apply(student_head(x), chunk), hidden[own], use_reentrant=False
        )

    losses = torch.cat(list(map(losses_of, _slices(len(hidden), _CHUNK_ROWS))))
    return reduced(losses.view(student_hidden.shape[:-1]), reduction)


@dataclass
class _Chunk:
    """The teacher's side of one chunk. `losses` is kept from the forward pass."""

    teacher: Logits
    head: LmHead | None
    beta: float
    ids: torch.Tensor | None
    losses: torch.Tensor | None = None

    def pieces(
        self, logits: torch.Tensor
    ) -> Iterator[tuple[slice, Callable[[torch.Tensor], torch.Tensor]]]:
        """Yields some rows of the student's `logits`, and the function that gives their losses."""
        teacher = self.teacher
        if self.head is not None:
            # Both passes must see one teacher, but only the forward pass runs under autocast.
            with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
                dense = self.head(teacher.hidden)
            teacher = Logits(
                vocab_size=dense.shape[1], temperature=teacher.temperature, dense=dense
            )
        size = math.ceil(_CPU_PIECE_LOGITS / logits.shape[1]) if logits.is_cpu else _CHUNK_ROWS
        for own in _slices(len(logits), size):

            def losses(student: torch.Tensor, own: slice = own) -> torch.Tensor:
                ids = _ids_of(self.ids, own)
                return distillation_loss(student, teacher[own], self.beta, "none", ids)

            yield own, losses


class _Losses(torch.autograd.Function):
    """Maps a chunk's logits to each row's loss, and saves nothing but them for the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, chunk: _Chunk) -> torch.Tensor:
        ctx.save_for_backward(logits)
        ctx.chunk = chunk
        if chunk.losses is None:  # The checkpoint calls this again, only to get the logits back.
            chunk.losses = torch.cat([losses(logits[own]) for own, losses in chunk.pieces(logits)])
        return chunk.losses.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        [logits] = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for own, losses in ctx.chunk.pieces(logits):
            with torch.enable_grad():
                piece = logits[own].detach().requires_grad_()
                gradient[own] = torch.autograd.grad(losses(piece), piece, weights[own])[0]
        return gradient, None


def _as_result(teacher: Source, head: LmHead | None) -> Logits:
    """Returns the teacher as a result. A tensor has hidden states if there is a head."""
    if isinstance(teacher, Logits):
        if head is None and teacher.hidden is not None and teacher.logsumexp is None:
            raise ValueError(
                f"The teacher has only hidden states: {teacher!r}. Pass its Head as teacher_head."
            )
        return teacher
    values = teacher.detach().flatten(0, -2)
    if head is None:
        return Logits(vocab_size=values.shape[1], dense=values)
    # The head's logits will give the vocabulary's size.
    return Logits(vocab_size=0, hidden=values, head_id=getattr(teacher, HEAD_ID_TAG, None))


def _slices(count: int, most: int) -> list[slice]:
    """Cuts `count` rows into slices of nearly equal size. There is at least one slice."""
    parts = max(1, math.ceil(count / most))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _ids_of(ids: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    return ids if ids is None or ids.ndim < 2 else ids[rows]
