"""Turns an item of the input into token ids, and the rows that are wanted of them."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.checks import is_integer
from vllm_logits.dump.formats import MAX_RECORD_CHARS, TOO_LONG, Item, normal_name
from vllm_logits.logits import Logits
from vllm_logits.request.options import View, view_options

_USUAL_COLUMNS = (["text"], ["messages"], ["input_ids"], ["prompt", "completion"])
_MAX_ID_CHARS = 1000


class BadRecord(ValueError):
    pass


@dataclass(frozen=True)
class Example:
    """`number` is the item's place in the corpus. Rows run from `start` to `stop`."""

    id: str | int
    number: int
    offset: int
    token_ids: NDArray[np.int32]
    start: int
    stop: int

    def options(self, view: View) -> dict[str, Any]:
        """Each record draws with a seed of its own, the same in every run."""
        options = view_options(view) | {"start": self.start}
        if view.sample:
            options["seed"] = ((view.seed or 0) * 2**40 + self.number) % 2**63
        return options

    def wanted(self, rows: Logits) -> Logits:
        return rows[: self.stop - self.start]


@dataclass(frozen=True)
class Encoder:
    """`chosen` is what --column named; `max_tokens` is the most that the model can score."""

    tokenizer: Any
    view: View
    chosen: list[str]
    vocab_size: int
    max_tokens: int
    truncate: bool

    def __call__(self, item: Item, number: int) -> Example:
        if item.problem:
            raise BadRecord(item.problem)
        if isinstance(item.value, str):
            record_id, content = number, [item.value]
        else:
            fields = _fields(item.value)
            record_id, content = _record_id(fields.get("id"), number), self._content(fields)
        if len(content) == 1:
            ids, start = self._tokens(content[0]), 0
        elif self.view.max_pool:
            raise BadRecord(
                "--max-pool cannot leave out a completion's last row. Join the two texts"
            )
        else:
            ids, start = self._prompt_and_completion(*content)
        if len(ids) > self.max_tokens and not self.truncate:
            raise BadRecord(
                f"it has {len(ids):,} tokens, and the model takes {self.max_tokens:,}. "
                "Give --truncate to keep the beginning"
            )
        ids = ids[: self.max_tokens]
        stop = len(ids) - (len(content) - 1)  # a completion's last token predicts nothing of it
        start = max(start, self.view.start if self.view.start >= 0 else stop + self.view.start)
        if start >= stop:
            raise BadRecord(f"it has no rows from position {start} on, in {len(ids):,} tokens")
        return Example(record_id, number, item.offset, np.array(ids, np.int32), start, stop)

    def _content(self, fields: dict[str, Any]) -> list[Any]:
        kinds = [self.chosen] if self.chosen else _USUAL_COLUMNS
        present = [kind for kind in kinds if all(fields.get(name) is not None for name in kind)]
        if len(present) != 1:
            filled = [name for name, value in fields.items() if value is not None]
            wanted = " or ".join(" with ".join(kind) for kind in kinds)
            raise BadRecord(
                f"it needs {'just one of ' if present else ''}{wanted}, and has "
                f"{reprlib.repr(filled)}. Fill that in, or choose a field with --column"
            )
        return [_cell(name, fields[name]) for name in present[0]]

    def _tokens(self, content: Any, generation_prompt: bool = False) -> list[int]:
        if isinstance(content, str):
            return self.tokenizer.encode(_checked(content), verbose=False)
        if not isinstance(content, list) or not content:
            raise BadRecord(f"{reprlib.repr(content)} is not a text, messages or token ids")
        if isinstance(content[0], dict):
            return self._chat(content, generation_prompt)
        for token_id in content:
            if not is_integer(token_id) or not 0 <= token_id < self.vocab_size:
                shown = reprlib.repr(token_id)
                raise BadRecord(f"{shown} is not a token id from 0 to {self.vocab_size - 1}")
        return content

    def _chat(self, messages: list[Any], generation_prompt: bool) -> list[int]:
        for message in messages:
            if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
                raise BadRecord(f"the message {reprlib.repr(message)} needs a role and a content")
            if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
                raise BadRecord(f"the content of {reprlib.repr(message)} must be a text")
        # Parquet fills each message's absent fields with nulls, which a template would take up.
        messages = [{k: v for k, v in each.items() if v is not None} for each in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt
            )
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the model's chat template refuses it ({error})") from error
        return self.tokenizer.encode(_checked(text), add_special_tokens=False, verbose=False)

    def _prompt_and_completion(self, prompt: Any, completion: Any) -> tuple[list[int], int]:
        """The tokens, and the first position that predicts one of the completion's."""
        if type(prompt) is not type(completion) or not completion:
            raise BadRecord("its prompt and completion must be two texts, or two lists, not empty")
        first = self._tokens(prompt, generation_prompt=True)
        whole = self._tokens(prompt + completion)
        # A token that spans the boundary, as after a prompt's last space, is the completion's.
        pairs = enumerate(zip(first, whole, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), len(first))
        return whole, max(0, shared - 1)


def columns_of(chosen: list[str]) -> list[str]:
    return chosen or [name for kind in _USUAL_COLUMNS for name in kind]


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRecord(
            f"{reprlib.repr(value)} is not an object or a text. For a file that is one JSON "
            "array, give --format json"
        )
    fields = {normal_name(name): field for name, field in value.items()}
    # Where two names differ only in case, the exact one counts.
    return fields | {name: field for name, field in value.items() if name in fields}


def _cell(name: str, value: Any) -> Any:
    """A table holds a list as JSON."""
    if name in ("messages", "input_ids") and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadRecord(f"its {name} is not a JSON list ({error})") from None
    return value


def _record_id(given: Any, number: int) -> Any:
    if given is None:
        return number
    if not (is_integer(given) or isinstance(given, str)) or len(str(given)) > _MAX_ID_CHARS:
        raise BadRecord(
            f"its id, {reprlib.repr(given)}, must be an integer, or a text of at most "
            f"{_MAX_ID_CHARS:,} characters"
        )
    return _checked(given) if isinstance(given, str) and given.strip() else given


def _checked(text: str) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise BadRecord(TOO_LONG)
    if not text:
        raise BadRecord("its text is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(0, error.start - 20) : error.end + 20])
        raise BadRecord(f"it is not UTF-8, near {near}. Save the file as UTF-8") from None
    return text
