"""A server that a long job relies on: it may restart, but must come back with the same model."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_logits.client import identity
from vllm_logits.client.blocking import Client
from vllm_logits.client.errors import OVERLOADED, ServerError, Unreachable

logger = logging.getLogger(__name__)

# Less than the half hour after which training processes stop waiting for each other.
PATIENCE_SECONDS = 20 * 60
_PAUSE_SECONDS = 3
_AWAY = (502, 503, 504)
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


class Waiter:
    """Repeats work while its server is away or overloaded. Threads share one deadline.

    Until some work has succeeded, only overload is waited for, since the address may be wrong.
    """

    def __init__(self, away: tuple[int, ...] = _AWAY) -> None:
        self._awaited, self._has_succeeded = (*OVERLOADED, *away), False
        self._deadline: float | None = None
        self._lock, self._cancelled = threading.Lock(), threading.Event()

    def wait_for(self, work: Callable[[], _T]) -> _T:
        failures, is_late = 0, False
        try:
            while True:
                try:
                    result = work()
                    self._has_succeeded = True
                    return result
                except ServerError as error:
                    if error.status not in OVERLOADED and not self._has_succeeded:
                        raise
                    if not isinstance(error, Unreachable) and error.status not in self._awaited:
                        failures += 1
                        if _is_refusal(error) or failures > _OTHER_FAILURES:
                            raise
                    if (is_late := self._is_late(error)) or self._cancelled.wait(_PAUSE_SECONDS):
                        raise
        finally:
            if not is_late:  # A missed deadline stays, so that queued work does not wait again.
                self._deadline = None

    def cancel(self) -> None:
        """Makes every thread that waits, now or later, raise its error."""
        self._cancelled.set()

    def _is_late(self, error: ServerError) -> bool:
        with self._lock:
            if (deadline := self._deadline) is None:
                deadline = self._deadline = time.monotonic() + PATIENCE_SECONDS
                logger.warning("%s Trying again, for up to %d s.", error, PATIENCE_SECONDS)
        return time.monotonic() > deadline


class WatchedServer:
    """Runs a job's requests, and checks the model again whenever the server has restarted.

    Attributes:
        client: A copy of the one given, with `options` and no progress bar.
        observed: What the server showed of its model at the start.
    """

    def __init__(self, client: Client, max_model_len: int | None = None, **options: Any) -> None:
        self.client = client._with(progress=False, **options)
        # Dynamo's front end forgets a model while it has no worker, and then answers 404.
        self.waiter = Waiter((*_AWAY, 404) if self.client._is_dynamo else _AWAY)
        self._checking = threading.Lock()

        def begin() -> tuple[int, str | None, identity.Observed]:
            length = max_model_len or self.client._describe()["max_model_len"]
            return length, identity.instance(self.client), identity.observe(self.client, length)

        self.max_model_len, instance, self.observed = self.waiter.wait_for(begin)
        self.vocab_size: int = self.observed["vocab_size"]
        self._checked = {instance}

    def call(self, work: Callable[[], _T]) -> _T:
        """Returns what `work` gives, once it is known that the right model gave it."""

        def checked() -> _T:
            try:
                result = work()
            except ServerError as error:
                if _is_refusal(error):
                    self._check_model()  # Another model would be the cause.
                raise
            self._check_model()
            return result

        return self.waiter.wait_for(checked)

    def check_tokenizer(self, tokenizer: Any, whose: str, advice: str) -> None:
        """Only ids cross the network, so each must stand for the same token on both sides."""
        if self.client._is_dynamo:
            raise ValueError(
                f"Dynamo does not give its tokenizer, so that cannot be compared with {whose}. Run "
                "the model with vllm serve."
            )
        facts = self.call(lambda: self.client._describe(vocabulary=True))
        if (vocabulary := facts["vocabulary"]) is None:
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
        instance = identity.instance(self.client)
        with self._checking:
            if instance not in self._checked:
                now = identity.observe(self.client, self.max_model_len)
                if difference := identity.difference(self.observed, now):
                    raise OtherModel(difference)
                self._checked.add(instance)


def _is_refusal(error: ServerError) -> bool:
    return 400 <= (error.status or 0) < 500 and error.status not in OVERLOADED
