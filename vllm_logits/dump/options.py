"""Checks the options of a dump, before any model loads. They are the flags of the command."""

import codecs
import dataclasses
import io
import json
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vllm_logits.checks import OptionError, check_count, check_names, is_integer, refuse
from vllm_logits.dump.readers import formats
from vllm_logits.dump.readers.items import normal_name
from vllm_logits.dump.records.columns import ALPACA
from vllm_logits.dump.runners.sparse import TOP_K
from vllm_logits.dump.task import Task
from vllm_logits.head import Head
from vllm_logits.request.arrays import TokenIds
from vllm_logits.request.options import View, given_options
from vllm_logits.scoring.arguments import read_windows

# An engine and /v1/completions both take these, and with them a prompt still has one answer.
_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "ignore_eos",
    "stop",
    "stop_token_ids",
)
_VIEW_OPTIONS = [field.name for field in dataclasses.fields(View) if field.name != "next_ids"]


def read_task(options: Mapping[str, Any]) -> Task:
    """Takes the flags as keywords, such as `id_column` for --id-column. None means not given."""
    given = {name: value for name, value in options.items() if value is not None}
    known = list(_VIEW_OPTIONS)

    def take(name: str, read: Callable[[str, Any], Any], default: Any = None) -> Any:
        known.append(name)
        return read(name, given.pop(name)) if name in given else default

    if dtype := take("store_dtype", _text):
        if "dtype" in given:
            raise OptionError("store_dtype", "is the view's dtype. Give only one of the two.")
        given["dtype"] = dtype
    task = Task(
        view=View(),
        columns=take("column", _names, []),
        ignored=take("ignore", _names, []),
        id_column=normal_name(take("id_column", _text, "")) or None,
        splits=take("split", _names, []),
        excluded=take("exclude", _texts, []),
        format=take("format", _one_of(*formats.KINDS)),
        encoding=take("encoding", _encoding),
        skips_bad_records=take("on_error", _one_of("stop", "skip")) == "skip",
        truncate=take("truncate", _switch, False),
        add_eos=take("add_eos", _switch, False),
        allow_dropped=take("allow_dropped", _switch, False),
        chat_template=take("chat_template", _chat_template),
        special_tokens=not take("no_special_tokens", _switch, False),
        template_kwargs=take("template_kwargs", _json_object, {}),
        assistant_only=take("assistant_only", _switch, False),
        windows=read_windows(take("window", check_count), take("stride", check_count)),
        generate=take("generate", check_count),
        sampling=take("sampling", _sampling, {}),
        sparse=take("sparse", check_count),
        head=take("head", lambda name, head: _head(name, head, given.get("hidden"))),
        shard_bytes=take("shard_mib", _size, 128) * 2**20,
    )
    check_names(given, known, "options")
    task = dataclasses.replace(task, view=_view(given, task.sparse))
    _check_together(task)
    return task


def flag_of(option: str) -> str:
    """Returns the command's spelling of an option, or of a path such as `sampling.top_p`."""
    name, dot, rest = option.partition(".")
    return "--" + ("store_dtype" if name == "dtype" else name).replace("_", "-") + dot + rest


def _view(options: dict[str, Any], sparse: int | None) -> View:
    view = View(**options)
    if isinstance(view.gather, TokenIds):
        raise OptionError("gather", "must be one list of ids here, since records differ in length.")
    if not sparse:
        return view
    if others := given_options(view).keys() - {"start"}:
        flag = flag_of(min(others))
        raise OptionError("sparse", f"keeps a vector and no rows, so it cannot go with {flag}.")
    return View(top_k=TOP_K, start=view.start)


def _check_together(task: Task) -> None:
    if len(task.columns) > 2 and tuple(task.columns[:-1]) != ALPACA[:2]:
        raise OptionError("column", f"takes one name, PROMPT,COMPLETION, or {','.join(ALPACA)}.")
    if task.sampling and not task.generate:
        raise OptionError("sampling", "needs --generate.")
    if task.windows and task.truncate:
        raise OptionError(
            "window", "scores all of a long record, and --truncate cuts it. Give one of them."
        )
    others = {
        "--window": task.windows,
        "--truncate": task.truncate,
        "--start": task.view.start,
        "spans": task.view.spans,
        "--assistant-only": task.assistant_only,
        "--sparse": task.sparse,
        "--add-eos": task.add_eos,
    }
    if task.generate and (given := [flag for flag, value in others.items() if value]):
        raise OptionError(
            "generate", f"keeps the rows of the teacher's answer, so it cannot go with {given[0]}."
        )


def _switch(name: str, value: Any) -> bool:
    return value if isinstance(value, bool) else refuse(name, "True or False", value)


def _text(name: str, value: Any) -> str:
    return value if isinstance(value, str) else refuse(name, "a text", value)


def _texts(name: str, value: Any) -> list[str]:
    return [_text(name, each) for each in (value if isinstance(value, list | tuple) else [value])]


def _names(name: str, value: Any) -> list[str]:
    """Takes a list of names, or one text in which commas separate them."""
    names = value.split(",") if isinstance(value, str) else _texts(name, value)
    return list(map(normal_name, names)) if value else []


def _one_of(*valid: str) -> Callable[[str, Any], str]:
    expected = f"one of {', '.join(valid)}"
    return lambda name, value: value if value in valid else refuse(name, expected, value)


def _size(name: str, value: Any) -> float:
    is_size = isinstance(value, numbers.Real) and float(value) > 0
    return float(value) if is_size else refuse(name, "a number above 0", value)


def _encoding(name: str, value: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(_text(name, value)).name)
    except LookupError:
        advice = "Give a name such as cp1252 or utf-16-le."
        raise OptionError(name, f"{value} is unknown. {advice}") from None
    return value


def _json_object(name: str, value: Any) -> dict[str, Any]:
    """Takes a dict, or a text that holds one as JSON."""
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError) as error:
        advice = " Put single quotes around it, and double ones inside." * isinstance(value, str)
        raise OptionError(name, f"is not JSON ({error}).{advice}") from None
    if not isinstance(parsed, dict):
        refuse(name, 'a JSON object, such as {"name": "value"}', parsed)
    return parsed


def _sampling(name: str, value: Any) -> dict[str, Any]:
    check_names(sampling := _json_object(name, value), _SAMPLING_OPTIONS, name)
    for option in ("seed", "min_tokens"):
        if not is_integer(sampling.get(option, 0)):
            refuse(f"{name}.{option}", "an integer", sampling[option])
    return sampling


def _chat_template(name: str, file: Any) -> str:
    try:
        template = Path(file).read_text("utf-8-sig")
    except (OSError, TypeError, ValueError) as error:
        cause = f"needs a file of UTF-8, and {file} cannot be read: {error}"
        raise OptionError(name, cause) from None
    if "messages" not in template:
        raise OptionError(name, f"{file} is no chat template, since it does not use messages.")
    return template


def _head(name: str, value: Any, is_hidden: Any) -> Head:
    if not is_hidden:
        raise OptionError(name, "goes only with --hidden.")
    if isinstance(value, str | os.PathLike):
        return Head.load(value)
    return value if isinstance(value, Head) else refuse(name, "a Head, or its file", value)
