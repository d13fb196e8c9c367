"""Turns examples into records, on any `Backend`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch

from vllm_logits.client import ServerError, retries
from vllm_logits.dump.examples import Example, Result, Scored, Scorer, example_of, record_of
from vllm_logits.dump.readers.items import BadRecord, short_of_memory
from vllm_logits.dump.runners import sparse
from vllm_logits.dump.task import Task
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.protocol.errors import Code
from vllm_logits.scoring.backend import Backend, Generation, Refusal
from vllm_logits.scoring.scorer import score_each
from vllm_logits.store import Record, manifest
from vllm_logits.tokens import Tokens


class NoHead(ValueError):
    """The model's LM head cannot be exported, so its hidden states would be of no use."""


def prepare(backend: Backend, task: Task, folder: Path, background: list[list[int]]) -> Scorer:
    """Saves the head, tries the options, and returns the scorer. See `sparse` for `background`."""
    head = None
    if task.view.hidden or task.head:
        head = _head(backend, task.head)
    elif task.view.layers:
        head = _head_if_offered(backend)
    score = functools.partial(run, backend, task)

    # If a prompt of one token is refused, the options are at fault. `record_of` raises that error.
    trial = example_of([0])
    rows = max(1, task.sampling.get("min_tokens", 1))
    [result] = score([dataclasses.replace(trial, positions=trial.positions.repeat(rows))])
    served = record_of(result).logits
    if head is not None:
        _check_belongs(head, served)
        head.save(folder / manifest.HEAD)
    return sparse.with_vectors(score, task.sparse, background, folder) if task.sparse else score


def run(backend: Backend, task: Task, examples: Iterable[Example]) -> Iterator[Result]:
    """Yields each example's result, in order."""
    to_send, sent = itertools.tee(examples)
    results: Any
    if task.generate:
        results = backend.generate(
            Generation(x.token_ids.tolist(), task.sampling_of(x), task.view_of(x)) for x in to_send
        )
    else:
        prompts = ((Tokens(example.token_ids), task.view_of(example)) for example in to_send)
        results = score_each(backend, prompts, task.windows)
    # A notebook keeps the last traceback, and with it any generator that was left unclosed. That
    # one's requests would stay in the engine, and their outputs would go to the user's next call.
    with contextlib.closing(results):
        for result, example in zip(results, sent, strict=False):
            if isinstance(result, Refusal):
                if getattr(result, "code", None) == Code.SHORT_OF_MEMORY:  # It may fit next time.
                    raise short_of_memory(example.item, str(result))
                yield BadRecord(str(result))
            elif task.generate:
                yield _answered(example, result)
            else:
                ids, mask = torch.from_numpy(example.token_ids), example.loss_mask
                loss_mask = None if mask is None else torch.from_numpy(mask)
                yield Scored(Record(example.id, ids, result, loss_mask=loss_mask))


def _answered(example: Example, answer: Any) -> Scored:
    """Joins a prompt and its answer. The first row is that of the prompt's last position."""
    token_ids = torch.tensor([*example.token_ids.tolist(), *answer.token_ids], dtype=torch.int32)
    rows = dataclasses.replace(answer.logits, start=len(example.token_ids) - 1)
    return Scored(Record(example.id, token_ids, rows), answer.finish_reason == "length")


def _head_if_offered(backend: Backend) -> Head | None:
    """Residuals are of use without the head. `Store.head` says how to add one that is missing."""
    try:
        return backend.head()
    except ServerError as error:
        if error.status != HTTPStatus.FORBIDDEN and not retries.is_bad_input(error):
            raise
        return None
    except ValueError:
        return None


def _check_belongs(head: Head, rows: Logits) -> None:
    pairs = [("head", head.id, rows.head_id)]
    if head.norm is not None and rows.norm_id is not None:
        pairs.append(("final norm", head.norm.id, rows.norm_id))
    for name, given, served in pairs:
        if served not in (None, given):
            raise ValueError(
                f"--head is {given}, but the server's {name} is {served}. Write it with the "
                "server's --revision and --dtype."
            )


def _head(backend: Backend, given: Head | Path | None) -> Head:
    if given is not None:
        return Head.load(given) if isinstance(given, Path) else given
    try:
        return backend.head()
    except ServerError as error:
        advice = "Or give --head FILE, which `vllm-logits head` writes."
        raise ServerError(f"--hidden needs the head. {error} {advice}", error.status) from error
    except ValueError as error:
        raise NoHead(str(error)) from error
