"""Reads the arguments of `score`, as far as that is possible without a tokenizer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch

from vllm_logits.checks import OptionError, check_count, check_names, is_integer, refuse
from vllm_logits.request.arrays import read_gather
from vllm_logits.request.options import View, lay_over, parse_view

MIN_PROMPTS_FOR_BAR = 32
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal")

# What callers give.
TextOrIds = str | Sequence[int] | np.ndarray | torch.Tensor
Texts = TextOrIds | Iterable[TextOrIds]
Messages = Sequence[Mapping[str, Any]]
Prompts = TextOrIds | Messages | Iterable[TextOrIds | Messages]
Views = Iterable[Mapping[str, Any] | View | None]


@dataclass(frozen=True)
class Chat:
    """A conversation, as JSON, so that equal ones are rendered once."""

    json: bytes

    def messages(self) -> Any:
        return orjson.loads(self.json)


# What those become.
Completion = str | list[int]
Prompt = Completion | Chat


class Item(NamedTuple):
    """One prompt of a call."""

    prompt: Prompt
    completion: Completion | None
    view: View


class Windows(NamedTuple):
    size: int
    stride: int


def read_items(
    prompts: Prompts, completions: Texts | None, views: Views | None, options: dict[str, Any]
) -> list[Item]:
    given = as_list(prompts)
    texts = [None] * len(given) if completions is None else as_list(completions)
    advice = "Repeat a prompt for each of its choices, and give one-token ids as [[319], [350]]."
    _check_length("completions", texts, given, advice)
    check_names(options, [field.name for field in fields(View)], "view")
    own: list[Any]
    if views is None:
        shared, own = parse_view(options, "view"), [None] * len(given)
    else:
        if isinstance(views, Mapping | View | str) or not isinstance(views, Iterable):
            refuse("views", "a list with a mapping of options for each prompt", views)
        _check_length("views", own := list(views), given, "{} keeps the shared view.")
        options = _with_checked_ids(options)

    items = []
    for index, (prompt, text, view) in enumerate(zip(given, texts, own, strict=True)):
        with noting_index(index):
            items.append(
                Item(
                    read_prompt(prompt),
                    None if completions is None else read_completion(text),
                    shared if views is None else lay_over(options, view, f"views[{index}]"),
                )
            )
            if completions is not None:
                _check_chooses_no_rows(items[-1].view)
    return items


def read_windows(window: Any, stride: Any) -> Windows | None:
    if window is None:
        if stride is not None:
            raise OptionError("stride", "is the step between windows. Give window too.")
        return None
    size = check_count("window", window)
    step = max(1, size // 2) if stride is None else check_count("stride", stride)
    if step > size:
        raise OptionError(
            "stride", f"is {step:,}, so windows of {size:,} would leave tokens out. Lower it."
        )
    return Windows(size, step)


def as_list(given: Any) -> list[Any]:
    """A text, one list of ids or one list of messages is a single entry."""
    if isinstance(given, np.ndarray | torch.Tensor):
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    entries = list(given)
    is_one = entries and (is_integer(entries[0]) or isinstance(entries[0], Mapping))
    return [entries] if is_one else entries


def read_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return _read_chat(prompt)
    return read_text(prompt, "A prompt", "a text, a list of one or more token ids, or messages")


def read_completion(completion: Any) -> Completion:
    return read_text(completion, "A completion", "a text, or a list of one or more token ids")


def read_text(given: Any, name: str, expected: str) -> str | list[int]:
    """The ids after the first are checked where they are used."""
    value = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise OptionError(name, f"is not valid Unicode ({error}). Decode it again.") from None
        return value
    if not isinstance(value, list | tuple | range) or not value or not is_integer(value[0]):
        refuse(name, expected, given)
    return list(value)


def is_text_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS)


@contextmanager
def noting_index(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was prompt {index}.")
        raise


def _read_chat(messages: Any) -> Chat:
    """Only token ids are scored, so an image would silently count as its placeholder."""
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            refuse("A prompt", 'a text, a plain list of ids, or messages with a "role"', messages)
        if isinstance(parts := message.get("content"), list | tuple):
            for part in parts:
                if not is_text_part(part):
                    raise OptionError(
                        "A message",
                        "has a part that is not text, which score cannot take. Use chat, and ask "
                        'for {"prompt": ...}.',
                    )
    try:
        return Chat(orjson.dumps(messages, default=dict))
    except TypeError as error:
        raise OptionError("A message", f"holds what JSON cannot ({error}).") from None


def _with_checked_ids(options: dict[str, Any]) -> dict[str, Any]:
    """So that a long shared list is checked once, and not for each prompt."""
    if options.get("gather") is None:
        return options
    try:
        return options | {"gather": read_gather(options["gather"])}
    except OptionError as error:
        raise OptionError(f"gather{error.option}", error.problem) from None


def _check_length(name: str, entries: list[Any], prompts: list[Any], advice: str) -> None:
    if len(entries) != len(prompts):
        raise OptionError(
            name,
            f"has {len(entries):,} entries for {len(prompts):,} prompts. Give one for each. "
            + advice,
        )


def _check_chooses_no_rows(view: View) -> None:
    for option in ("start", "spans", "next_ids"):
        if getattr(view, option):
            raise OptionError(
                option, "cannot go with completions, which choose the rows. Slice the result."
            )
