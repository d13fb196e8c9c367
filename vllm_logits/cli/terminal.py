"""Prints the commands' messages and errors safely, and keeps vLLM's log off the terminal."""

import contextlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn, TextIO

import typer

from vllm_logits.escaping import printable

# This matches the last line of a traceback, after any prefix that vLLM's logger gave it.
_EXCEPTION_LINE = re.compile(r"\b\w+(?:Error|Exception): .+")
_SECRET_FLAG = "--(?:api.?key|hf.token)"
_SECRET = re.compile(rf"(?<=://)(?:[^\s/]*:\S*|[^\s/]+)(?=@)|({_SECRET_FLAG}[= ])\S+")


def without_secrets(text: str) -> str:
    """Hides keys, tokens and a URL's credentials, in a message that quotes the command line."""
    return _SECRET.sub(r"\1***", text)


def flags_without_secrets(words: list[str]) -> list[str]:
    """Does the same for separate words, in which a secret may hold spaces."""
    shown = []
    for before, word in itertools.pairwise(["", *words]):
        if re.fullmatch(_SECRET_FLAG, before):
            word = "***"
        shown.append(without_secrets(re.sub(rf"(?s)^({_SECRET_FLAG}=).*", r"\1***", word)))
    return shown


def say(line: str, terminal: TextIO | None = None) -> None:
    """Prints one line, even if a file's name in it holds a line break."""
    print(printable(line), file=terminal or sys.stderr, flush=True)


def fail(message: str, *more_lines: str) -> NoReturn:
    for line in (f"Error: {message}", *more_lines):
        say(line)
    raise typer.Exit(1)


def check_writable(file: Path) -> None:
    """Ends the command if a file cannot be written. Call it before the slow work."""
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        fail(f"Cannot write {file}. Give a file name in a folder that can be written to.")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Ends the command with a one-line error if the block meets bad input or a failing disk."""
    try:
        yield
    except (ValueError, OSError) as error:
        fail(str(error))


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ValueError(
            f"This needs {error.name}. Install our {extra} extra: pip install '.[{extra}]'."
        ) from error


@contextlib.contextmanager
def reporting_any(verbose: bool, log: IO[bytes] | None = None) -> Iterator[None]:
    """Ends the command with the cause of any exception, or if `verbose` with its traceback."""
    try:
        yield
    except (typer.Exit, typer.BadParameter):
        raise
    except Exception as error:
        if verbose:
            raise
        cause, notes = str(error) or type(error).__name__, getattr(error, "__notes__", ())
        # If the engine core fails, vLLM raises only a pointer to the error in its log.
        if log and "root cause above" in cause.lower():
            log.seek(0)
            cause = next(iter(_EXCEPTION_LINE.findall(log.read().decode(errors="replace"))), cause)
        if type(error).__module__.startswith("vllm_logits") or isinstance(error, OSError):
            fail(cause, *notes)
        fail(*cause.splitlines(), *notes, "Run again with --verbose for more.")


@contextlib.contextmanager
def engine_log(verbose: bool) -> Iterator[TextIO]:
    """Hides what vLLM and its child processes print, or with `verbose` sends it to stderr.

    Stdout is kept for results. Yields the real stderr. An exception goes to `reporting_any`.
    """
    with tempfile.TemporaryFile() as log, open(os.dup(2), "w") as terminal:
        target = 2 if verbose else log.fileno()
        stdout, stderr = _redirected(sys.stdout, 1, target), _redirected(sys.stderr, 2, target)
        with reporting_any(verbose, log), stdout, stderr:
            yield terminal


@contextlib.contextmanager
def _redirected(stream: TextIO, descriptor: int, target: int) -> Iterator[None]:
    """Points a file descriptor, and so also that of child processes, at `target`."""
    stream.flush()
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        stream.flush()
        os.dup2(saved, descriptor)
        os.close(saved)
