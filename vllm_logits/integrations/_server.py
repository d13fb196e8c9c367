"""A server that a long job relies on: it may restart, but must come back with the same model."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_logits.client import Client, ServerError, identity
from vllm_logits.client.errors import Unreachable

logger = logging.getLogger(__name__)

# Less than the half hour after which training processes stop waiting for each other.
PATIENCE_SECONDS = 20 * 60
_PAUSE_SECONDS = 3
# A server that is going down also fails requests in other ways, but not for long.
_OTHER_FAILURES = 3
_T = TypeVar("_T")


class OtherModel(RuntimeError):
    """Going on would mix two models' values."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"The server no longer runs the model that this job began with: {difference}. Serve "
            "the same weights in the same dtype, and resume the job."
        )


class Served:
    """`client` is a copy of the one given, with these options and no progress bar."""

    def __init__(self, client: Client, **options: Any) -> None:
        self.client = client._with(progress=False, **options)
        facts = self.client._describe()
        self.max_model_len: int = facts["max_model_len"]
        self.vocab_size: int = facts["vocab_size"]
        self._checked = {facts["instance"]}  # each start of a server has its own
        self._observed = identity.observe(self.client, self.max_model_len)

    def call(self, work: Callable[[], _T]) -> _T:
        """What `work` gives, once it is known that the right model gave it."""
        deadline, failures = None, 0
        while True:
            try:
                result = work()
                self._check_model()
                return result
            except ServerError as error:
                is_away = isinstance(error, Unreachable) or error.status in (502, 503, 504)
                failures += not is_away
                if 400 <= (error.status or 0) < 500 and error.status != 429:
                    with contextlib.suppress(ServerError):
                        self._check_model()  # which would be the cause
                    raise
                if deadline is None:
                    deadline = time.monotonic() + PATIENCE_SECONDS
                    logger.warning("%s Trying again, for up to %d s.", error, PATIENCE_SECONDS)
                if failures > _OTHER_FAILURES or time.monotonic() > deadline:
                    raise
            time.sleep(_PAUSE_SECONDS)

    def check_tokenizer(self, tokenizer: Any, whose: str, advice: str) -> None:
        """Only ids cross the network, so each must stand for the same token on both sides."""
        if (vocabulary := self.client._describe(vocabulary=True)["vocabulary"]) is None:
            raise ValueError(
                f"The server has no tokenizer to compare with {whose}. Start it without "
                "--skip-tokenizer-init."
            )
        theirs = {number: token for token, number in vocabulary.items()}
        ours = {number: token for token, number in tokenizer.get_vocab().items()}
        if tokenizer.pad_token_id not in theirs:  # added for batching, and never sent
            ours.pop(tokenizer.pad_token_id, None)
        if different := {number for number, _ in ours.items() ^ theirs.items()}:
            first = min(different)
            here, there = (ascii(x[first]) if first in x else "unused" for x in (ours, theirs))
            raise ValueError(
                f"The server's tokenizer differs from {whose} in {len(different):,} of its ids: "
                f"{first} is {there} there, and {here} here. {advice}"
            )

    def _check_model(self) -> None:
        if (instance := self.client._describe()["instance"]) not in self._checked:
            now = identity.observe(self.client, self.max_model_len)
            if difference := identity.difference(self._observed, now):
                raise OtherModel(difference)
            self._checked.add(instance)
