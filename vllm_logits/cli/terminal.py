"""Keeps the terminal readable: users' text stays text, and vLLM's log stays out of the way."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, TextIO

import typer

# The last line of a traceback, after whatever prefix vLLM's logger gave it.
_EXCEPTION_LINE = re.compile(r"\b\w+(?:Error|Exception): .+")
_SECRET = re.compile(r"(?<=://)[^\s/]*:\S*(?=@)|(--api.?key[= ])\S+")


def printable(text: str) -> str:
    """Spells out control and direction characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_secrets(text: str) -> str:
    """Hides keys, and logins in URLs, in a message that repeats words of the command line."""
    return _SECRET.sub(r"\1***", text)


def say(line: str, terminal: TextIO | None = None) -> None:
    """Prints one line, even if a file's name in it holds a line break."""
    print(printable(line), file=terminal or sys.stderr, flush=True)


def fail(message: str, *more_lines: str) -> NoReturn:
    for line in (f"Error: {message}", *more_lines):
        say(line)
    raise typer.Exit(1)


def check_writable(file: Path) -> None:
    """Before a model loads, rather than after."""
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        fail(f"Cannot write {file}. Give a file name in a folder that can be written to.")


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """For a command without an engine: bad input or a bad disk ends it with the cause."""
    try:
        yield
    except (ValueError, OSError) as error:
        fail(str(error))


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(
            f"This needs {error.name}. Install our {extra} extra: pip install '.[{extra}]'."
        ) from error


@contextlib.contextmanager
def engine_log(verbose: bool) -> Iterator[TextIO]:
    """Sends what vLLM and its children print to stderr, or nowhere. Stdout is for results.

    Yields the real stderr. An exception ends the command with its cause, or, if `verbose`,
    with its traceback.
    """
    with tempfile.TemporaryFile() as log, open(os.dup(2), "w") as terminal:
        try:
            with _redirected(2 if verbose else log.fileno()):
                yield terminal
        except (typer.Exit, typer.BadParameter):
            raise
        except Exception as error:
            if verbose:
                raise
            cause = str(error) or type(error).__name__
            log.seek(0)
            # An engine in another process leaves its own error in the log.
            causes = _EXCEPTION_LINE.findall(log.read().decode(errors="replace"))
            if "root cause above" in cause.lower() and causes:
                cause = causes[0]
            is_ours = type(error).__module__.startswith("vllm_logits") or isinstance(error, OSError)
            if is_ours:
                fail(cause, *getattr(error, "__notes__", ()))
            fail(*cause.splitlines(), "Run again with --verbose for vLLM's log.")


@contextlib.contextmanager
def _redirected(target: int) -> Iterator[None]:
    def point(descriptors: dict[int, int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, source in descriptors.items():
            os.dup2(source, descriptor)

    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    point(dict.fromkeys(saved, target))
    try:
        yield
    finally:
        point(saved)
        for copy in saved.values():
            os.close(copy)
