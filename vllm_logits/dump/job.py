"""Runs one dump, from the checks of a resumed store to the summary."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_logits import files
from vllm_logits.dump import resume, summary, tally
from vllm_logits.dump.blocks import Block, BlockBuilder
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.examples import Example, Scorer
from vllm_logits.dump.model_info import ModelInfo, fingerprint
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import Corpus, open_corpus
from vllm_logits.dump.readers.items import InputError
from vllm_logits.dump.records import layouts
from vllm_logits.dump.runners import pipeline, scorer, sparse
from vllm_logits.dump.task import Task
from vllm_logits.dump.writer import Writer
from vllm_logits.logits import dtype_name
from vllm_logits.request.options import view_options
from vllm_logits.scoring.backend import Backend
from vllm_logits.scoring.identity import Observed
from vllm_logits.store import manifest, open_store

_ROUNDED_TAIL = (
    "Warning: --store-dtype rounds the top logits, which blurs how much probability lies outside "
    "them. For distillation, keep the model's dtype."
)
_STORED_AS_GIVEN = (
    "format encoding ignore id_column add_eos allow_dropped no_special_tokens template_kwargs "
    "assistant_only generate sampling sparse"
)
_SPARSE_BYTES = 6  # A sparse vector takes this much for each weight with its id.


def open_input(data: Any, task: Task, folder: Path) -> Corpus:
    return open_corpus(data, layouts.reading(task), folder, task.format, task.split, task.exclude)


def dump(
    writer: Writer,
    corpus: Corpus,
    task: Task,
    model: ModelInfo,
    progress: Progress,
    run: Callable[[pipeline.Work], None] | None = None,
) -> list[str]:
    """Writes or resumes the store, and returns the lines of the summary.

    The work runs on `model.backend`. If there is none, `run` must start the model and do the work.
    It is called only if there is any left.
    """
    backend = model.backend
    with backend.interruptible() if backend else contextlib.nullcontext():
        writer.begin(_settings(model, task), corpus.describe(), corpus.left_out)
        encoder = ItemEncoder(model, task, writer.manifest["date"])
        builder = BlockBuilder(corpus, encoder, model.threads)
        observed = backend.observe() if backend else None
        if writer.manifest["shards"]:
            store = open_store(writer.folder, partial=True)
            progress.say(f"Checking the {len(store):,} records that the store holds ...")
            passed = builder.take(store.manifest["read"]["items"])
            first_example = resume.check_records(store, passed, writer.changed_flags)
            if backend and observed:
                resume.check_model(store, backend, observed, task, first_example)
        ending = "It was already complete."
        if not writer.manifest["complete"]:
            writer.resume(corpus.left_out, observed)
            _save_tokenizer(model.tokenizer, writer.folder)
            for line in summary.left_out_lines(corpus.left_out):
                progress.say(line)
            if task.view.top_k and task.view.dtype not in (
                None,
                "float32",
                dtype_name(model.dtype),
            ):
                progress.say(_ROUNDED_TAIL)
            progress.begin(corpus.size, builder.offset)
            _score_the_rest(writer, builder, task, model, progress, run)
            writer.finish(tally.repeated_ids(writer.folder, writer.manifest))
            ending = progress.speed()
    return summary.describe(writer.folder, writer.manifest, corpus.left_out, ending)


def _score_the_rest(
    writer: Writer,
    builder: BlockBuilder,
    task: Task,
    model: ModelInfo,
    progress: Progress,
    run: Callable[[pipeline.Work], None] | None,
) -> None:
    def size_of(example: Example) -> int:
        rows = task.sparse * _SPARSE_BYTES if task.sparse else example.result_bytes
        return example.token_ids.nbytes + rows

    def commit(block: Block, shard: dict[str, Any] | None) -> None:
        if task.on_error == "stop":
            block.check_none_rejected()
        if model.backend is not None:
            model.backend.check_unchanged()
        writer.commit(block, shard)
        progress.warn(block.warnings)

    first = len(writer.manifest["shards"])
    blocks = builder.blocks(first, size_of, task.shard_mib * 2**20, task.on_error == "skip")
    unchecked = None if model.backend else writer.manifest["observed"]
    background = sparse.background_ids(model) if task.sparse else []
    prepare = functools.partial(_prepare, task, writer.folder.absolute(), background, unchecked)
    try:
        # The first block is read before a model loads, so that bad input is refused at once.
        if ahead := list(itertools.islice(blocks, 1)):
            progress.warn(ahead[0].warnings)
            blocks = _starting_with(ahead, blocks)
            work = pipeline.Work(blocks, prepare, writer.folder, commit, progress.advance)
            if model.backend is not None:
                pipeline.run(work, model.backend)
            elif run is not None:
                run(work)
    except InputError:
        writer.note_bad_input()
        raise
    finally:
        progress.close()
    if not writer.manifest["shards"]:
        rejected = writer.manifest["rejected"]
        writer.note_bad_input()
        where = f" See {writer.folder / manifest.REJECTS}." if rejected else ""
        raise InputError(f"The input has no usable record, and {rejected:,} bad ones.{where}")


def _prepare(
    task: Task, folder: Path, background: list[list[int]], earlier: Observed | None, model: Backend
) -> Scorer:
    """Checks a newly started engine against what an earlier run observed, and makes its scorer."""
    if earlier:
        resume.check_same_model(earlier, model.observe())
    return scorer.prepare(model, task, folder, background)


def _starting_with(ahead: list[Block], rest: Iterator[Block]) -> Iterator[Block]:
    """Like `itertools.chain`, but it does not keep the first block in memory."""
    yield ahead.pop()
    yield from rest


def _settings(model: ModelInfo, task: Task) -> dict[str, Any]:
    """Returns all that decides what a record holds. An unused flag is None, as in older stores."""
    window, stride = task.windows or (None, None)
    template = task.chat_template and hashlib.sha256(task.chat_template.encode()).hexdigest()
    return {
        "model": model.name,
        "revision": model.revision,
        "engine": model.engine,
        "tokenizer": fingerprint(model.tokenizer),
        "vocab_size": model.vocab_size,
        "view": view_options(task.view),
        "column": task.column,
        "chat_template": template,
        "truncate": model.max_tokens if task.truncate else None,
        "window": window,
        "stride": stride,
    } | {name: getattr(task, name) or None for name in _STORED_AS_GIVEN.split()}


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Saves the tokenizer in the store, so that its tokens can be shown without the model."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        with files.replacing(folder / manifest.TOKENIZER) as partial:
            partial.write_text(backend.to_str(), "utf-8")
