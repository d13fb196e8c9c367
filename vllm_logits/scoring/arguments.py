"""Checks the arguments of `score`, as far as that is possible without a tokenizer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits.checks import OptionError, check_count, check_names, is_integer, refuse
from vllm_logits.request.id_lists import checking_once, read_gather
from vllm_logits.request.options import View, merge_view, parse_view
from vllm_logits.tokens import Input, Options
from vllm_logits.tokens.inputs import as_plain_data, read_content
from vllm_logits.tokens.messages import read_chat, read_tools

MIN_PROMPTS_FOR_BAR = 32

# These are the types that callers may give.
TextOrIds = str | Sequence[int] | np.ndarray | torch.Tensor
Texts = TextOrIds | Iterable[TextOrIds]
Messages = Sequence[Mapping[str, Any]]
Prompts = TextOrIds | Messages | Iterable[TextOrIds | Messages]
Views = Iterable[Mapping[str, Any] | View | None]


class Prompt(NamedTuple):
    """One checked prompt of a call, with its completion, and the view to return for it."""

    input: Input
    view: View


class Windows(NamedTuple):
    """A long text is scored in windows of `size` tokens, which begin `stride` tokens apart."""

    size: int
    stride: int


def read_options(
    tools: Any, template_kwargs: Any, assistant_only: Any, allow_dropped: Any
) -> Options:
    given = {"tools": tools, "template_kwargs": template_kwargs}
    given = {name: as_plain_data(x, name) for name, x in given.items() if x is not None}
    given |= {"assistant_only": assistant_only, "allow_dropped": allow_dropped}
    options = Options.read(given)
    return options.replace(tools=read_tools(options.tools))


@checking_once()
def read_prompts(
    prompts: Prompts,
    completions: Prompts | None,
    views: Views | None,
    view: dict[str, Any],
    options: Options = Options(),  # noqa: B008 (It is immutable.)
) -> list[Prompt]:
    given = as_list(prompts)
    replies = [None] * len(given) if completions is None else as_list(completions)
    advice = (
        "Repeat a prompt for each of its choices. Give each completion of ids or of messages its "
        "own list, as in [[319], [350]]."
    )
    _check_length("completions", replies, given, advice)
    check_names(view, [field.name for field in fields(View)], "view")
    own: list[Any]
    if views is None:
        shared, own = parse_view(view, "view"), [None] * len(given)
    else:
        if isinstance(views, Mapping | View | str) or not isinstance(views, Iterable):
            refuse("views", "a list with a mapping of options for each prompt", views)
        _check_length("views", own := list(views), given, "{} keeps the shared view.")
        view = _with_checked_ids(view)

    checked = []
    for index, (prompt, reply, own_view) in enumerate(zip(given, replies, own, strict=True)):
        with noting_index(index):
            completion = None if completions is None else read_content(reply, "A completion")
            pair = Input(read_content(prompt, "A prompt"), completion, options)
            chosen = shared if views is None else merge_view(view, own_view, f"views[{index}]")
            _check(pair, chosen)
            checked.append(Prompt(pair, chosen))
    return checked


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
    """Returns a list of prompts. A text, a list of ids or a list of messages is one prompt."""
    if isinstance(given, np.ndarray | torch.Tensor):
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    entries = list(given)
    is_one = entries and (is_integer(entries[0]) or isinstance(entries[0], Mapping))
    return [entries] if is_one else entries


@contextmanager
def noting_index(index: int) -> Iterator[None]:
    """Adds the prompt's index, as a note, to any exception that the block raises."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This was prompt {index}.")
        raise


def _with_checked_ids(options: dict[str, Any]) -> dict[str, Any]:
    """Checks the shared `gather` ids now, so that an error in them does not blame a prompt."""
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


def _check(given: Input, view: View) -> None:
    """Refuses what is wrong under any model, so that a client need not send it."""
    prompt, completion, options = given
    if given.is_chat():
        read_chat(prompt, completion)
    elif options.tools or options.template_kwargs:
        name = "tools" if options.tools else "template_kwargs"
        raise OptionError(name, "needs a chat template. Give the prompt as messages.")
    elif options.assistant_only and completion is None:
        raise OptionError("assistant_only", "needs messages. Give the prompt as messages.")
    chooser = "assistant_only" if completion is None else "completions"
    for option in ("start", "spans", "next_ids"):
        if getattr(view, option) and (completion is not None or options.assistant_only):
            raise OptionError(
                option, f"cannot go with {chooser}, by which the rows are chosen. Slice the result."
            )
