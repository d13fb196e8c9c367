"""Shows how far a dump has come."""

import time
from collections.abc import Callable
from typing import Any, TextIO

from tqdm import tqdm

from vllm_logits.dump import summary
from vllm_logits.dump.examples import Example
from vllm_logits.dump.tally import Tally


class Progress:
    """The time left is by the share of the input's bytes that has been scored."""

    def __init__(self, terminal: TextIO, say: Callable[[str], None]) -> None:
        self.say, self._warned = say, set[str]()
        self._arguments: dict[str, Any] = {"file": terminal, "smoothing": 0}
        self._bar: Any = None
        self._tokens = 0
        self._began = self._latest = 0.0

    def begin(self, size: int, done: int) -> None:
        self._arguments |= {"total": size, "initial": done}

    def warn(self, warnings: Tally) -> None:
        """Of each kind once, so that a long run can be stopped early. The summary counts them."""
        for kind in [kind for kind in warnings if kind not in self._warned]:
            self._warned.add(kind)
            self.note(f"Warning: {summary.warning(kind, warnings[kind])}")

    def note(self, line: str) -> None:
        """Prints a line above the bar."""
        with tqdm.external_write_mode(self._arguments["file"]):
            self.say(line)

    def advance(self, example: Example, tokens: int) -> None:
        self._latest = time.monotonic()
        self._tokens += tokens
        if self._bar is None:  # the clock starts once the model is up
            self._began = self._latest
            self._bar = tqdm(
                **self._arguments,
                mininterval=0.5 if self._arguments["file"].isatty() else 30,
                miniters=0,
                bar_format="{percentage:3.0f}%|{bar:24}| {remaining} left{postfix}",
            )
        rate = f", {self._rate():,.0f} a second" if self._rate() else ""
        self._bar.set_postfix_str(f"{self._tokens:,} tokens{rate}", False)
        self._bar.update(example.item.offset - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._arguments["file"].flush()

    def speed(self) -> str:
        rate = f", at {self._rate():,.0f} a second" if self._rate() else ""
        return f"This run scored {self._tokens:,} tokens{rate}."

    def _rate(self) -> float:
        seconds = self._latest - self._began
        return self._tokens / seconds if seconds > 1 else 0.0
