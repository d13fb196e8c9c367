"""Turns an item of the input into token ids, and the positions whose rows are wanted."""

import numpy as np
from numpy.typing import NDArray

from vllm_logits.dump import records
from vllm_logits.dump.chat_layouts import Chat
from vllm_logits.dump.chat_tokens import ChatEncoder
from vllm_logits.dump.examples import Example
from vllm_logits.dump.items import BadRecord, Item, Warnings, checked_text
from vllm_logits.dump.records import Texts, Tokens
from vllm_logits.dump.task import ANSWER_DROPPED, Task
from vllm_logits.dump.teacher import Teacher
from vllm_logits.memory import available_bytes, format_bytes
from vllm_logits.request.columns import Column, HeadShape, row_bytes
from vllm_logits.request.spec import ViewSpec
from vllm_logits.scoring.tokens import completion_start

_ALWAYS_FITS = 256 << 20
_COPIES = 3  # of a long record's rows: its windows, their join, and the next record


class Encoder:
    def __init__(self, teacher: Teacher, task: Task) -> None:
        self._teacher, self._task, self._chat = teacher, task, ChatEncoder(teacher, task)
        wanted = ViewSpec.of(task.view, range(0), teacher.vocab_size).wanted  # which checks it
        widths = (teacher.hidden_size, teacher.vocab_size)
        sizes = dict(row_bytes(wanted, HeadShape(*(Column(teacher.dtype, (n,)) for n in widths))))
        self._record_bytes, self._row_bytes = sizes.pop("pooled", 0), sum(sizes.values())
        if task.windows is not None and task.windows.size > teacher.max_tokens:
            raise ValueError(
                f"--window is {task.windows.size:,}, and the model takes {teacher.max_tokens:,} "
                "tokens. Lower it, or raise the engine's --max-model-len."
            )

    def __call__(self, item: Item, number: int, warnings: Warnings) -> Example:
        if item.problem:
            raise BadRecord(item.problem)
        task = self._task
        try:
            record_id, content = records.read(
                item.value, task.columns, task.ignored, bool(task.generate), warnings
            )
            if isinstance(content, Chat):
                content = self._chat(content, warnings)
        except RecursionError:
            raise BadRecord("it is nested too deeply") from None
        if isinstance(content, Texts):
            content = self._texts(content, warnings)
        if task.assistant_only and content.is_target is None:
            raise BadRecord(
                "--assistant-only needs messages, a completion or labels, and it has only a text. "
                "If it also has a chat, choose that with --column"
            )
        if not len(content.ids):
            raise BadRecord("it has no tokens")
        if (largest := content.ids.max()) >= self._teacher.vocab_size:
            raise BadRecord(
                f"{largest} is not a token id from 0 to {self._teacher.vocab_size - 1}, which are "
                "those of the model's head"
            )
        ids, positions = (self._to_answer if task.generate else self._to_score)(content, warnings)
        size = len(positions) * self._row_bytes + self._record_bytes
        if task.windows and size > _ALWAYS_FITS and size * _COPIES > available_bytes():
            raise BadRecord(
                f"its rows take {format_bytes(size)}, which memory cannot hold. Split it"
            )
        record_id = number if record_id is None else record_id
        return Example(
            record_id, number, item, ids.astype(np.int32), positions.astype(np.int32), size
        )

    def _texts(self, texts: Texts, warnings: Warnings) -> Tokens:
        def encode(text: str) -> list[int]:
            special = self._task.special_tokens
            return self._teacher.tokenizer.encode(checked_text(text), add_special_tokens=special)

        prompt, completion = texts
        if self._task.generate and completion is not None:
            warnings[ANSWER_DROPPED], completion = "", None
        ids = encode(prompt + (completion or ""))
        if ids[:2] == [self._teacher.tokenizer.bos_token_id] * 2 and self._task.special_tokens:
            warnings["A text begins with two BOS tokens; --no-special-tokens adds none"] = ""
        if completion is None:
            return Tokens(np.array(ids))
        # A token that spans the boundary, as after a prompt's last space, is the completion's.
        start = completion_start(encode(prompt), ids, self._teacher.tokenizer)
        return Tokens(np.array(ids), np.arange(len(ids)) >= start)

    def _to_score(self, tokens: Tokens, warnings: Warnings) -> tuple[NDArray[np.int64], ...]:
        (ids, is_target), most = tokens, self._teacher.max_tokens
        if len(ids) > most and self._task.windows is None:
            if not self._task.truncate:
                raise BadRecord(
                    f"it has {len(ids):,} tokens, and the model takes {most:,}. Give --truncate "
                    "to keep the beginning, or begin a new store with --window to score it all"
                )
            warnings["--truncate cut a record short"], ids = f"{len(ids):,} tokens", ids[:most]
        positions = np.arange(len(ids))
        if is_target is not None:
            positions = np.flatnonzero(is_target[1 : len(ids)])
        start = self._task.view.start
        positions = positions[start:] if start < 0 else positions[positions >= start]
        if not len(positions):
            since = f" from position {start} on" * (start > 0)
            raise BadRecord(f"it has no rows to keep{since}, in {len(ids):,} tokens")
        return ids, positions

    def _to_answer(self, tokens: Tokens, warnings: Warnings) -> tuple[NDArray[np.int64], ...]:
        (ids, is_target), most = tokens, self._teacher.max_tokens
        if is_target is not None and is_target.any():
            warnings[ANSWER_DROPPED], ids = "", ids[: is_target.argmax()]
        if not 0 < len(ids) <= most:
            raise BadRecord(
                f"its prompt has {len(ids):,} tokens, and the model takes 1 to {most:,}"
            )
        return ids, np.arange(len(ids) - 1, min(len(ids) - 1 + (self._task.generate or 0), most))
