"""Checks the flags of `dump` against each other, before anything loads."""

import codecs
import io
import json
from pathlib import Path
from typing import Any

from vllm_logits.checks import OptionError, check_names, is_integer
from vllm_logits.cli.terminal import fail
from vllm_logits.dump.readers.items import normal_name
from vllm_logits.dump.records.columns import ALPACA
from vllm_logits.dump.sparse import TOP_K
from vllm_logits.dump.task import SAMPLING_OPTIONS, Task
from vllm_logits.request.options import View, given_options


def view(sparse: int | None, **options: Any) -> View:
    try:
        chosen = View(**options)
    except OptionError as error:
        fail(f"{_flag(error.option)} {error.problem}")
    if not sparse:
        return chosen
    if others := given_options(chosen).keys() - {"start"}:
        fail(f"--sparse keeps a vector and no rows, so it cannot go with {_flag(min(others))}.")
    return View(top_k=TOP_K, start=chosen.start)


def names(given: str | None) -> list[str]:
    return [normal_name(name) for name in given.split(",")] if given else []


def columns(given: str | None) -> list[str]:
    if len(chosen := names(given)) > 2 and tuple(chosen[:-1]) != ALPACA[:2]:
        fail(f"--column takes one name, PROMPT,COMPLETION, or {','.join(ALPACA)}.")
    return chosen


def json_object(flag: str, given: str | None) -> dict[str, Any]:
    try:
        value = json.loads("{}" if given is None else given)
    except ValueError as error:
        fail(f"{flag} is not JSON ({error}). Put single quotes around it, and double ones inside.")
    if not isinstance(value, dict):
        fail(f'{flag} must be a JSON object, such as {{"name": "value"}}.')
    return value


def chat_template(file: Path | None) -> str | None:
    if file is None:
        return None
    try:
        template = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        fail(f"--chat-template needs a file of UTF-8, and {file} cannot be read: {error}")
    if "messages" not in template:
        fail(f"{file} is no chat template, since it does not use messages.")
    return template


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(name or "utf-8").name)
    except LookupError:
        fail(f"--encoding {name} is unknown. Give a name such as cp1252 or utf-16-le.")


def check_task(task: Task) -> None:
    try:
        check_names(task.sampling, SAMPLING_OPTIONS, "--sampling")
    except OptionError as error:
        fail(str(error))
    for name in ("seed", "min_tokens"):
        if not is_integer(task.sampling.get(name, 0)):
            fail(f"--sampling.{name} must be an integer.")
    if task.sampling and not task.generate:
        fail("--sampling needs --generate.")
    if task.windows and task.truncate:
        fail("--window scores all of a long record, and --truncate cuts it. Give one of them.")
    others = {
        "--window": task.windows,
        "--truncate": task.truncate,
        "--start": task.view.start,
        "--assistant-only": task.assistant_only,
        "--sparse": task.sparse,
        "--add-eos": task.add_eos,
    }
    if task.generate and (given := [flag for flag, value in others.items() if value]):
        fail(f"--generate keeps the rows of the teacher's answer, so it cannot go with {given[0]}.")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-").replace("dtype", "store-dtype")
