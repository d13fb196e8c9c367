"""Shows how far a dump has come."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from vllm_logits.dump import summary
from vllm_logits.dump.tally import Tally
from vllm_logits.escaping import printable


class Progress:
    """Prints a bar and messages. The time left follows from the share of the input that is done."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._warned = terminal, set[str]()
        self._size = self._done = self._tokens = 0
        self._bar: Any = None
        self._began = self._latest = 0.0

    @contextlib.contextmanager
    def showing(self, size: int, done: int) -> Iterator[None]:
        """Shows the bar within the block, for an input of `size` of which `done` is stored."""
        self._size, self._done = size, done
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
                self._terminal.flush()

    def warn(self, warnings: Tally) -> None:
        """Prints the first warning of each kind, so that the user can stop a long run early."""
        for kind in [kind for kind in warnings if kind not in self._warned]:
            self._warned.add(kind)
            self.say(f"Warning: {summary.warning(kind, warnings[kind])}")

    def say(self, line: str) -> None:
        """Prints a line above the bar."""
        with tqdm.external_write_mode(self._terminal):
            print(printable(line), file=self._terminal, flush=True)

    def advance(self, offset: int, tokens: int) -> None:
        self._latest = time.monotonic()
        self._tokens += tokens
        if self._bar is None:  # The clock starts with the first result, after the model has loaded.
            self._began = self._latest
            self._bar = tqdm(
                file=self._terminal,
                total=self._size,
                initial=self._done,
                smoothing=0,
                mininterval=0.5 if self._terminal.isatty() else 30,
                miniters=0,
                bar_format="{percentage:3.0f}%|{bar:24}| {remaining} left{postfix}",
            )
        self._bar.set_postfix_str(self._count_and_rate(), False)
        self._bar.update(offset - self._bar.n)

    def speed(self) -> str:
        return f"This run scored {self._count_and_rate()}."

    def _count_and_rate(self) -> str:
        seconds = self._latest - self._began
        rate = f", at {self._tokens / seconds:,.0f} a second" if seconds > 1 else ""
        return f"{self._tokens:,} tokens{rate}"
