"""Shows how far a dump has come."""

import time
from typing import Any, TextIO

from tqdm import tqdm

from vllm_logits.dump.examples import Example


class Progress:
    """The time left is by the share of the input's bytes that has been scored."""

    def __init__(self, size: int, done: int, terminal: TextIO) -> None:
        self._arguments: dict[str, Any] = {
            "total": size,
            "initial": done,
            "file": terminal,
            "smoothing": 0,
        }
        self._bar: Any = None
        self._tokens = 0
        self._began = self._latest = 0.0

    def advance(self, example: Example) -> None:
        self._latest = time.monotonic()
        self._tokens += len(example.token_ids)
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
        self._bar.update(example.offset - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def speed(self) -> str:
        rate = f", at {self._rate():,.0f} a second" if self._rate() else ""
        return f"This run scored {self._tokens:,} tokens{rate}."

    def _rate(self) -> float:
        seconds = self._latest - self._began
        return self._tokens / seconds if seconds > 1 else 0.0
