"""Shows how far a dump has come."""

import time
from typing import Any, TextIO

from tqdm import tqdm

from vllm_logits.dump import summary
from vllm_logits.dump.examples import Example
from vllm_logits.dump.tally import Tally
from vllm_logits.escaping import printable


class Progress:
    """Prints a bar and messages. The time left follows from the share of the input that is done."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._warned = terminal, set[str]()
        self._size = self._done = 0
        self._bar: Any = None
        self._tokens = 0
        self._began = self._latest = 0.0

    def begin(self, size: int, done: int) -> None:
        self._size, self._done = size, done

    def warn(self, warnings: Tally) -> None:
        """Prints the first warning of each kind, so that the user can stop a long run early."""
        for kind in [kind for kind in warnings if kind not in self._warned]:
            self._warned.add(kind)
            self.say(f"Warning: {summary.warning(kind, warnings[kind])}")

    def say(self, line: str) -> None:
        """Prints a line above the bar."""
        with tqdm.external_write_mode(self._terminal):
            print(printable(line), file=self._terminal, flush=True)

    def advance(self, example: Example, tokens: int) -> None:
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
        rate = f", {self._rate():,.0f} a second" if self._rate() else ""
        self._bar.set_postfix_str(f"{self._tokens:,} tokens{rate}", False)
        self._bar.update(example.item.offset - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._terminal.flush()

    def speed(self) -> str:
        rate = f", at {self._rate():,.0f} a second" if self._rate() else ""
        return f"This run scored {self._tokens:,} tokens{rate}."

    def _rate(self) -> float:
        seconds = self._latest - self._began
        return self._tokens / seconds if seconds > 1 else 0.0
