"""Renders and scores on a running server."""

import collections
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.client import Client, ServerError, batches, discovery, errors, identity, watching
from vllm_logits.dump.examples import Example, answered, scored
from vllm_logits.dump.readers.items import BadRecord
from vllm_logits.dump.runners.pipeline import Result
from vllm_logits.dump.task import Task
from vllm_logits.dump.teacher import Teacher, revision_of
from vllm_logits.head import Head
from vllm_logits.store import StoreError
from vllm_logits.tokens import Encoder, Input, TokenError, Tokens, media

_SCORING_REQUESTS, _ANSWERING_REQUESTS, _RENDERING_REQUESTS = 8, 256, 8
_BYTES_IN_FLIGHT = 128 << 20  # of rows; a larger record goes alone
_BAD_RECORD_STATUSES = (400, 413, 422)
_SAMPLE_TEXT = "Is this text, with 12 digits and caf\xe9s,\n  split in the same way?"


class Server:
    def __init__(self, url: str, api_key: str | None, model: str, task: Task) -> None:
        self._model, self._task = model, task
        frontend, card = watching.Waiter().wait_for(lambda: discovery.find(url, api_key, model))
        options = {"model": card["id"], "max_concurrency": _ANSWERING_REQUESTS}
        client = Client(url, api_key, frontend=frontend, **options)
        self._watched = watching.WatchedServer(client, card["max_model_len"])
        self._client, self._wait_for = self._watched.client, self._watched.waiter.wait_for
        self._first_chat: tuple[Input, Tokens] | None = None

    def teacher(self) -> Teacher:
        """Texts are tokenized here, so the model's tokenizer and configuration must be at hand."""
        from transformers import AutoConfig, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._model)
        config = AutoConfig.from_pretrained(self._model)
        placeholders = media.placeholder_ids(config)
        encode_here, lock = Encoder(lambda: tokenizer, None, placeholders), threading.Lock()

        def encode(given: Input) -> Tokens:
            if given.is_chat():
                return self._encode_there(given)
            with lock:
                return encode_here(given)

        with contextlib.suppress(ServerError):  # a proxy may not pass the route
            there = self._tokenize(Input(_SAMPLE_TEXT))
            if there.ids.tolist() != encode(Input(_SAMPLE_TEXT)).ids.tolist():
                raise ValueError(
                    f"The server splits a text into other tokens than {self._model}'s tokenizer "
                    "does. Start it without --tokenizer, or dump without --server."
                )
        facts = self._watched.observed
        return Teacher(
            name=self._model,
            revision=revision_of(self._model, None),
            tokenizer=tokenizer,
            encode=encode,
            placeholders=placeholders,
            vocab_size=facts["vocab_size"],
            hidden_size=config.get_text_config().hidden_size,
            max_model_len=self._watched.max_model_len,
            dtype=VALUE_DTYPES.get(facts["dtype"], torch.float32),
            engine={"server": True},
            threads=_RENDERING_REQUESTS,
            observed=facts,
            server=self,
        )

    def observe(self) -> identity.Observed:
        return self._wait_for(lambda: identity.observe(self._client, self._watched.max_model_len))

    def check_template(self) -> None:
        """The server renders the chats, and may have restarted with another template."""
        if self._first_chat is not None:
            chat, earlier = self._first_chat
            if self._tokenize(chat).ids.tolist() != earlier.ids.tolist():
                raise StoreError(
                    "The server now gives a chat other tokens than at the start of this run. Start "
                    "it with the same chat template as before, and run the same command again."
                )

    @contextlib.contextmanager
    def waiting_aloud(self, say: Callable[[str], None]) -> Iterator[None]:
        """In this block, `say` tells of each wait for the server, and Ctrl-C ends the wait.

        Python interrupts only the main thread, which would then wait for the others.
        """

        def tell(record: logging.LogRecord) -> bool:
            say(record.getMessage())
            return False

        def interrupt(*_: object) -> None:
            self._watched.waiter.cancel()
            raise KeyboardInterrupt

        with contextlib.ExitStack() as stack:
            watching.logger.addFilter(tell)
            stack.callback(watching.logger.removeFilter, tell)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, interrupt)
                stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            yield

    def head(self) -> Head:
        return self._watched.call(self._client.head)

    def score(self, examples: Iterable[Example]) -> Iterator[Result]:
        def size_of(example: Example) -> batches.Size:
            return batches.Size(len(example.token_ids), example.result_bytes)

        # Each answer has a seed of its own, and so a request of its own.
        packed = batches.pack(examples, size_of, 1 if self._task.generate else batches.MAX_PROMPTS)
        most = _ANSWERING_REQUESTS if self._task.generate else _SCORING_REQUESTS
        pending: collections.deque[tuple[Future[list[Result]], int]] = collections.deque()
        held = 0
        with ThreadPoolExecutor(most) as pool:
            for batch in packed:
                held += (size := sum(example.result_bytes for example in batch))
                while pending and (len(pending) == most or held > _BYTES_IN_FLIGHT):
                    held -= pending[0][1]
                    yield from pending.popleft()[0].result()
                pending.append((pool.submit(self._send, batch), size))
            while pending:
                yield from pending.popleft()[0].result()

    def _send(self, batch: list[Example]) -> list[Result]:
        task, prompts = self._task, [example.token_ids for example in batch]
        views = [task.view_of(example) for example in batch]

        def work() -> list[Result]:
            if task.generate:
                options = task.sampling_of(batch[0])
                [reply] = self._client.generate(prompts, {"output": views[0]}, **options)
                errors.check_not_aborted(reply.response["choices"][0])
                return [answered(batch[0], reply.outputs[0])]
            window, stride = task.windows or (None, None)
            results = self._client.score(prompts, views=views, window=window, stride=stride)
            return list(map(scored, batch, results))

        try:
            return self._watched.call(work)
        except ServerError as error:
            if error.status not in _BAD_RECORD_STATUSES:
                raise
            if len(batch) == 1:
                return [BadRecord(str(error))]
            done = error.completed
        return [
            scored(example, done[i]) if i in done else self._send([example])[0]
            for i, example in enumerate(batch)
        ]

    def _encode_there(self, chat: Input) -> Tokens:
        try:
            tokens = self._tokenize(chat)
        except ServerError as error:
            if error.status in _BAD_RECORD_STATUSES:
                raise TokenError(str(error)) from None
            raise
        self._first_chat = self._first_chat or (chat, tokens)
        return tokens

    def _tokenize(self, given: Input) -> Tokens:
        return self._wait_for(lambda: self._client._tokenize([given]))[0]
