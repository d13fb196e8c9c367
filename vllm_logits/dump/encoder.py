"""Turns an item of the input into token ids, and the positions whose rows are wanted."""

import contextlib

import numpy as np
from numpy.typing import NDArray

from vllm_logits.dump.examples import Example
from vllm_logits.dump.model_info import ModelInfo
from vllm_logits.dump.readers.items import BadRecord, Item, short_of_memory
from vllm_logits.dump.records import kept, layouts
from vllm_logits.dump.task import Task
from vllm_logits.memory import available_bytes, format_bytes, total_bytes
from vllm_logits.request.columns import HeadShape, result_bytes
from vllm_logits.request.spec import ViewSpec
from vllm_logits.tokens import Input, TokenError, Tokens, Warnings, media
from vllm_logits.tokens.chats import ANSWER_REPLACED

_ALWAYS_FITS = 256 << 20
# Memory must hold a long record's windows, their concatenation, and the next record's windows.
_COPIES = 3
_Rows = tuple[NDArray[np.int32], NDArray[np.int64]]


class ItemEncoder:
    """Makes examples of items. A chat template that prints today's date gets `date` instead."""

    def __init__(self, model: ModelInfo, task: Task, date: str | None = None) -> None:
        self.model, self.task, self.date = model, task, date
        self._options = task.options(date)
        wanted = ViewSpec.of(task.view, range(0), model.vocab_size).wanted  # It checks the view.
        head = HeadShape.of(model.hidden_size, model.vocab_size, model.dtype, model.dtype)
        self._row_bytes, self._record_bytes = result_bytes(wanted, head)
        if task.windows is not None and task.windows.size > model.max_tokens:
            raise ValueError(
                f"--window is {task.windows.size:,}, and the model takes {model.max_tokens:,} "
                "tokens. Lower it, or raise the engine's --max-model-len."
            )

    def __call__(self, item: Item, number: int, warnings: Warnings) -> Example:
        if item.problem:
            raise BadRecord(item.problem)
        try:
            record_id, content = layouts.read(item.value, self.task, self._options)
            tokens, fields = self._tokens(content, warnings), kept.read(item.value, self.task.keep)
        except TokenError as error:
            raise BadRecord(str(error)) from None
        except RecursionError:
            raise BadRecord("it is nested too deeply") from None
        warnings.update(tokens.warnings)
        if (largest := tokens.ids.max()) >= self.model.vocab_size:
            raise BadRecord(
                f"{largest} is not a token id from 0 to {self.model.vocab_size - 1}, which are "
                "those of the model's head"
            )
        choose_rows = self._to_answer if self.task.generate else self._to_score
        ids, positions = choose_rows(tokens, warnings)
        size = len(positions) * self._row_bytes + self._record_bytes
        if self.task.window and size > _ALWAYS_FITS:  # The engine checks only one window.
            _check_memory(size, item)
        record_id = number if record_id is None else record_id
        has_mask = self.task.view.layers and not self.task.generate
        mask = self._loss_mask(content, tokens)[: len(ids)] if has_mask else None
        return Example(record_id, number, item, ids, positions.astype(np.int32), size, mask, fields)

    def _loss_mask(self, content: Input | Tokens, tokens: Tokens) -> NDArray[np.bool_]:
        """Marks the record's targets, or else a chat's assistant turns, or else every token."""
        if tokens.is_target is not None:
            return tokens.is_target
        if isinstance(content, Tokens) or not content.is_chat():
            return np.ones(len(tokens.ids), bool)
        # A chat without such turns still has its states. The export for a drafter leaves it out.
        with contextlib.suppress(TokenError):
            options = content.options.replace(assistant_only=True)
            turns = self.model.encode(content._replace(options=options))
            if turns.is_target is not None and np.array_equal(turns.ids, tokens.ids):
                return turns.is_target
        return np.zeros(len(tokens.ids), bool)

    def _tokens(self, content: Input | Tokens, warnings: Warnings) -> Tokens:
        if isinstance(content, Input):
            if not content.is_chat() and (self.task.chat_template or self.task.template_kwargs):
                warnings["A text goes through no chat template"] = ""
            return self.model.encode(content)
        if self.task.assistant_only and content.is_target is None:
            raise BadRecord("--assistant-only needs labels or a mask beside token ids")
        media.check_no_placeholder(content.ids, self.model.placeholders)
        return content

    def _to_score(self, tokens: Tokens, warnings: Warnings) -> _Rows:
        ids, most = tokens.ids, self.model.max_tokens
        if len(ids) > most and self.task.window is None:
            if not self.task.truncate:
                raise BadRecord(
                    f"it has {len(ids):,} tokens, and the model takes {most:,}. Give --truncate "
                    "to keep the beginning, or begin a new store with --window to score it all"
                )
            warnings["--truncate cut a record short"], ids = f"{len(ids):,} tokens", ids[:most]
        positions = np.arange(len(ids))
        if tokens.is_target is not None and not self.task.all_positions:
            positions = np.flatnonzero(tokens.is_target[1 : len(ids)])
        start = self.task.view.start
        positions = positions[start:] if start < 0 else positions[positions >= start]
        if (spans := self.task.view.spans) is not None:
            # A position lies in a span if an odd number of the spans' edges are at or before it.
            positions = positions[np.searchsorted(np.ravel(spans), positions, "right") % 2 == 1]
        if not len(positions):
            since = f" from position {start} on" * (start > 0) + " in its spans" * bool(spans)
            raise BadRecord(f"it has no rows to keep{since}, in {len(ids):,} tokens")
        return ids, positions

    def _to_answer(self, tokens: Tokens, warnings: Warnings) -> _Rows:
        ids, most = tokens.ids, self.model.max_tokens
        if tokens.is_target is not None and tokens.is_target.any():
            warnings[ANSWER_REPLACED], ids = "", ids[: tokens.is_target.argmax()]
        if not 0 < len(ids) <= most:
            raise BadRecord(
                f"its prompt has {len(ids):,} tokens, and the model takes 1 to {most:,}"
            )
        return ids, np.arange(len(ids) - 1, min(len(ids) - 1 + (self.task.generate or 0), most))


def _check_memory(size: int, item: Item) -> None:
    if size * _COPIES > total_bytes():
        raise BadRecord(f"its rows take {format_bytes(size)}, which memory cannot hold. Split it")
    if size * _COPIES > (free := available_bytes()):
        cause = f"its rows need {format_bytes(size * _COPIES)}, and {format_bytes(free)} is free."
        raise short_of_memory(item, cause)
