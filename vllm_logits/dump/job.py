"""Runs one dump, from the checks of a resumed store to the summary."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_logits import files
from vllm_logits.dump import resume, summary
from vllm_logits.dump.blocks import Block, BlockBuilder, EncodeAll, encode_here
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.examples import Scorer
from vllm_logits.dump.model_info import ModelInfo, fingerprint
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import Corpus
from vllm_logits.dump.records import kept
from vllm_logits.dump.runners import pipeline, scorer, sparse
from vllm_logits.dump.task import Task
from vllm_logits.dump.writer import Writer
from vllm_logits.logits import dtype_name
from vllm_logits.request.options import view_options
from vllm_logits.scoring.backend import Backend
from vllm_logits.store import manifest, open_store

_ROUNDED = (
    "Warning: --store-dtype rounds the top logits, which can change their probabilities by several "
    "percent. For distillation, keep the model's dtype."
)
_STORED_AS_GIVEN = (
    "format encoding ignore id_column add_eos allow_dropped no_special_tokens template_kwargs "
    "assistant_only all_positions generate sampling sparse keep"
)


def dump(
    writer: Writer,
    corpus: Corpus,
    task: Task,
    model: ModelInfo,
    progress: Progress,
    start_and_run: Callable[[pipeline.Work], None] | None = None,
    encode_all: EncodeAll = encode_here,
) -> list[str]:
    """Writes or resumes the store, and returns the lines of the summary.

    The work runs on `model.backend`. If there is none, `start_and_run` must start the model and do
    the work. It is called only if there is any left.
    """
    backend = model.backend

    def commit(block: Block, shard: dict[str, Any] | None) -> None:
        if task.on_error == "stop":
            block.check_none_rejected()
        if backend:
            backend.check_unchanged()
        writer.commit(block, shard)
        progress.warn(block.warnings)

    def score(blocks: Iterator[Block]) -> None:
        # The first block is read before a model loads, so that bad input is refused at once.
        if (first := next(blocks, None)) is None:
            return
        progress.warn(first.warnings)
        blocks = itertools.chain(iter([first]), blocks)
        del first  # An exhausted iterator drops its list, so nothing keeps that block in memory.
        earlier = None if backend else writer.manifest["observed"]
        folder = writer.folder.absolute()
        background = sparse.background_ids(model) if task.sparse else []

        def prepare(started: Backend) -> Scorer:  # Ray pickles this, with all that it refers to.
            if earlier:
                resume.check_same_model(earlier, started.observe())
            return scorer.prepare(started, task, folder, background)

        # A store that was begun with plain tensors goes on so, for programs that read its shards.
        was_plain = any(not entry.get("is_compressed") for entry in writer.manifest["shards"])
        compress = not (task.no_compress or was_plain)
        work = pipeline.Work(blocks, prepare, folder, compress, commit, progress.advance)
        if backend:
            pipeline.run(work, backend)
        elif start_and_run:
            start_and_run(work)

    kept.check_present(corpus, task.keep)
    with contextlib.ExitStack() as stack:
        if backend:
            stack.enter_context(backend.interruptible())
        writer.begin(_settings(model, task), corpus.describe(), corpus.left_out)
        encoded = encode_all(ItemEncoder(model, task, writer.manifest["date"]), enumerate(corpus))
        builder = BlockBuilder(stack.enter_context(contextlib.closing(encoded)), task)
        observed = backend.observe() if backend else None
        if writer.manifest["shards"]:
            store = open_store(writer.folder, partial=True)
            progress.say(f"Checking the {len(store):,} records that the store holds ...")
            passed = builder.take(store.manifest["read"]["items"])
            first_examples = resume.check_records(store, passed, writer.changed_flags)
            if backend and observed:
                resume.check_model(store, backend, observed, task, first_examples)
        if writer.manifest["complete"]:
            ending = "It was already complete."
            return summary.describe(writer.folder, writer.manifest, corpus.left_out, ending)

        writer.resume(corpus.left_out, observed)
        _save_tokenizer(model.tokenizer, writer.folder)
        for line in summary.left_out_lines(corpus.left_out):
            progress.say(line)
        if task.view.top_k and task.view.dtype not in (None, "float32", dtype_name(model.dtype)):
            progress.say(_ROUNDED)
        with writer.finishing(), progress.showing(corpus.size, builder.offset):
            score(builder.blocks(len(writer.manifest["shards"])))
    return summary.describe(writer.folder, writer.manifest, corpus.left_out, progress.speed())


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
        "num_blocks": model.num_blocks if task.view.layers else None,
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
