"""Turns a conversation into the tokens that a server would see, and marks those to predict."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from vllm_logits.dump import chat_losses
from vllm_logits.dump.chat_layouts import Chat, Message
from vllm_logits.dump.items import BadRecord, Warnings, checked_text
from vllm_logits.dump.records import Tokens
from vllm_logits.dump.task import ANSWER_DROPPED, Task
from vllm_logits.dump.teacher import Teacher
from vllm_logits.dump.turns import TurnFinder

_CONTINUES = "continue_final_message"
_OPEN_ENDED = ("add_generation_prompt", _CONTINUES)


class ChatEncoder:
    def __init__(self, teacher: Teacher, task: Task) -> None:
        self._teacher, self._task = teacher, task

    def __call__(self, chat: Chat, warnings: Warnings) -> Tokens:
        kwargs = self._task.template_kwargs | chat.options.get("chat_template_kwargs", {})
        if kwargs:
            chat = dataclasses.replace(
                chat, options=chat.options | {"chat_template_kwargs": kwargs}
            )
            template = getattr(self._teacher.tokenizer, "chat_template", None)
            if template and (unused := [name for name in kwargs if name not in str(template)]):
                warnings["The model's chat template has no such variable"] = ", ".join(unused)
        if self._task.generate:
            chat = _unanswered(chat, warnings)
        ids = self._render(chat.messages, chat.options, self._task.generate is not None)
        if chat_losses.can_lose_parts(chat):
            probe = self._render(*chat_losses.probe(chat), self._task.generate is not None)
            decode = functools.partial(self._teacher.tokenizer.decode, skip_special_tokens=False)
            warnings.update(
                dict.fromkeys(chat_losses.left_out(chat, decode(ids), decode(probe)), "")
            )
        if chat.untrained and not (self._task.assistant_only or self._task.generate):
            warnings["Turns of weight 0 have rows too; --assistant-only leaves them out"] = ""
        if not self._task.assistant_only and chat.first_reply is None:
            return Tokens(np.array(ids))
        is_target = np.zeros(len(ids), bool)
        for first, stop in self._targets(chat, ids, warnings):
            is_target[first:stop] = True
        return Tokens(np.array(ids), is_target)

    def _targets(self, chat: Chat, ids: list[int], warnings: Warnings) -> list[tuple[int, int]]:
        first_reply = chat.first_reply or 0
        if not self._task.assistant_only:
            prompt = self._render(chat.messages[:first_reply], _closed(chat.options), True)
            if (shared := _shared_length(prompt, ids)) < len(prompt) - 1:
                # The template renders the prompt in another way once the completion follows it.
                try:
                    [(shared, _)] = self._turns.find(chat, ids, [first_reply])
                except BadRecord:
                    warnings["The chat template hides where a completion begins"] = (
                        "rows begin where the tokens differ from the prompt's"
                    )
            return [(shared, len(ids))]
        if any(map(chat.options.get, _OPEN_ENDED)):
            raise BadRecord(
                f"--assistant-only needs whole turns. Remove {' and '.join(_OPEN_ENDED)}"
            )
        turns = [
            index
            for index, message in enumerate(chat.messages[first_reply:], first_reply)
            if message["role"] == "assistant" and index not in chat.untrained
        ]
        if turns[:1] == [0]:
            warnings["A chat opens with the assistant; that turn has no rows"], turns = (
                "",
                turns[1:],
            )
        if not turns:
            raise BadRecord("it has no turn of the assistant, so --assistant-only keeps no rows")
        return self._turns.find(chat, ids, turns)

    @functools.cached_property
    def _turns(self) -> TurnFinder:
        return TurnFinder(self._render, self._teacher.tokenizer)

    def _render(self, messages: list[Message], options: dict[str, Any], opens: bool) -> list[int]:
        def render(**flags: bool) -> list[int]:
            request = {"messages": messages} | flags | options
            try:
                body = json.dumps(request, ensure_ascii=False)
            except TypeError as error:
                raise BadRecord(f"it holds what a chat request cannot ({error})") from None
            return self._teacher.render(checked_text(body).encode())

        try:
            return render(add_generation_prompt=opens and not options.get(_CONTINUES))
        except BadRecord as error:
            if (
                opens
                or messages[-1]["role"] != "assistant"
                or "Expected last role" not in str(error)
            ):
                raise
        # Mistral's renderer takes a last turn of the assistant only as one to continue.
        ids = render(add_generation_prompt=False, continue_final_message=True)
        eos = self._teacher.tokenizer.eos_token_id
        return ids if ids[-1] == eos else [*ids, eos]


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), len(second))


def _closed(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OPEN_ENDED}


def _unanswered(chat: Chat, warnings: Warnings) -> Chat:
    messages = chat.messages[: chat.first_reply]
    while messages and messages[-1]["role"] == "assistant" and not chat.options.get(_CONTINUES):
        messages.pop()
    if not messages:
        raise BadRecord("it has no message to answer")
    if len(messages) < len(chat.messages):
        warnings[ANSWER_DROPPED] = ""
    options = dict(chat.options)
    if not options.pop("add_generation_prompt", True) and not options.get(_CONTINUES):
        warnings["--generate needs the generation prompt, which a record had turned off"] = ""
    return dataclasses.replace(chat, messages=messages, options=options, first_reply=None)
