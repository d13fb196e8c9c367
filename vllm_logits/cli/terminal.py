"""Keeps the terminal readable: users' text stays text, and vLLM's log stays out of the way."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import typer

# The last line of a traceback, after whatever prefix vLLM's logger gave it.
_EXCEPTION_LINE = re.compile(r"\b\w+(?:Error|Exception): .+")


def printable(text: str) -> str:
    """Spells out control and direction characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    print("\n".join(map(printable, message.splitlines())), file=sys.stderr)


def fail(message: str) -> NoReturn:
    say(f"Error: {message}")
    raise typer.Exit(1)


def check_writable(file: Path) -> None:
    """Before a model loads, rather than after."""
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        fail(f"Cannot write {file}. Give a file name in a folder that can be written to.")


@contextlib.contextmanager
def engine_log(verbose: bool) -> Iterator[None]:
    """Sends what vLLM and its children print to stderr, or nowhere. Stdout is for results.

    An exception ends the command with its cause, and with its traceback if `verbose`.
    """
    with tempfile.TemporaryFile() as log:
        try:
            with _redirected(sys.stderr.fileno() if verbose else log.fileno()):
                yield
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
            fail(f"{cause}\nRun again with --verbose for vLLM's log.")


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
