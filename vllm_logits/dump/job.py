"""One dump, from its checks to its summary."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_logits import files
from vllm_logits.dump import repeats, resume, summary
from vllm_logits.dump.blocks import Block, Cutter
from vllm_logits.dump.encoder import Encoder
from vllm_logits.dump.examples import Example
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers.corpus import Corpus
from vllm_logits.dump.readers.items import InputError
from vllm_logits.dump.runners.pipeline import Advance, Commit
from vllm_logits.dump.task import Task
from vllm_logits.dump.teacher import Teacher, fingerprint
from vllm_logits.dump.writer import Writer
from vllm_logits.logits import dtype_name
from vllm_logits.request.options import view_options
from vllm_logits.store import manifest, open_store

# Scores the blocks into the folder, commits each in order, and reports each example.
Run = Callable[[Iterator[Block], Path, Commit, Advance], None]

_ROUNDED_TAIL = (
    "Warning: --store-dtype rounds the top logits, which blurs how much probability lies outside "
    "them. For distillation, keep the model's dtype."
)
_SPARSE_BYTES = 6  # for each weight, with its id


@dataclass(frozen=True, kw_only=True)
class Options:
    task: Task
    kind: str | None = None
    encoding: str | None = None
    skip: bool = False
    shard_bytes: float = 128 << 20


def dump(
    writer: Writer, corpus: Corpus, teacher: Teacher, options: Options, run: Run, progress: Progress
) -> list[str]:
    """Returns the summary's lines. `run` is called only if there is work left."""
    server = teacher.server
    with server.waiting_aloud(progress.note) if server else contextlib.nullcontext():
        return _dump(writer, corpus, teacher, options, run, progress)


def _dump(
    writer: Writer, corpus: Corpus, teacher: Teacher, options: Options, run: Run, progress: Progress
) -> list[str]:
    writer.begin(_settings(teacher, options), corpus.describe(), corpus.left_out)
    encoder = Encoder(teacher, options.task, writer.manifest["date"])
    cutter = Cutter(corpus, encoder, teacher.threads)
    if writer.manifest["shards"]:
        store = open_store(writer.folder, partial=True)
        progress.say(f"Checking the {len(store):,} records that the store holds ...")
        passed = cutter.take(store.manifest["read"]["items"])
        first_example = resume.check_records(store, passed, writer.changed_flags)
        resume.check_server(store, teacher, first_example)
    if writer.manifest["complete"]:
        ending = "It was already complete."
        return summary.describe(writer.folder, writer.manifest, corpus.left_out, ending)
    writer.resume(corpus.left_out, teacher.observed)
    _save_tokenizer(teacher.tokenizer, writer.folder)
    for line in summary.left_out_lines(corpus.left_out):
        progress.say(line)
    view = options.task.view
    if view.top_k and view.dtype not in (None, "float32", dtype_name(teacher.dtype)):
        progress.say(_ROUNDED_TAIL)

    def size_of(example: Example) -> int:
        sparse = options.task.sparse
        return example.token_ids.nbytes + (
            sparse * _SPARSE_BYTES if sparse else example.result_bytes
        )

    def commit(block: Block, shard: dict[str, Any] | None) -> None:
        if not options.skip:
            block.check_none_rejected()
        # A server's weights can also change without a restart.
        if teacher.server is not None and teacher.observed is not None:
            resume.check_same_model(teacher.observed, teacher.server.observe())
            teacher.server.check_template()
        writer.commit(block, shard)
        progress.warn(block.warnings)

    first = len(writer.manifest["shards"])
    blocks = cutter.blocks(first, size_of, options.shard_bytes, options.skip)
    progress.begin(corpus.size, cutter.offset)
    try:
        # Before a model loads, so that input that is wrong throughout is refused at once.
        if ahead := list(itertools.islice(blocks, 1)):
            progress.warn(ahead[0].warnings)
            run(_starting_with(ahead, blocks), writer.folder, commit, progress.advance)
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
    writer.finish(repeats.of_ids(writer.folder, writer.manifest))
    return summary.describe(writer.folder, writer.manifest, corpus.left_out, progress.speed())


def _starting_with(ahead: list[Block], rest: Iterator[Block]) -> Iterator[Block]:
    yield ahead.pop()
    yield from rest


def _settings(teacher: Teacher, options: Options) -> dict[str, Any]:
    """All that decides a record's contents. What is not used is None, as in older stores."""
    task = options.task
    window, stride = task.windows or (None, None)
    return {
        "model": teacher.name,
        "revision": teacher.revision,
        "engine": teacher.engine,
        "tokenizer": fingerprint(teacher.tokenizer),
        "vocab_size": teacher.vocab_size,
        "view": view_options(task.view),
        "format": options.kind,
        "encoding": options.encoding,
        "column": task.columns,
        "ignore": task.ignored or None,
        "id_column": task.id_column,
        "add_eos": task.add_eos or None,
        "allow_dropped": task.allow_dropped or None,
        "chat_template": task.chat_template
        and hashlib.sha256(task.chat_template.encode()).hexdigest(),
        "truncate": teacher.max_tokens if task.truncate else None,
        "no_special_tokens": not task.special_tokens or None,
        "template_kwargs": task.template_kwargs or None,
        "assistant_only": task.assistant_only or None,
        "window": window,
        "stride": stride,
        "generate": task.generate,
        "sampling": task.sampling or None,
        "sparse": task.sparse,
    }


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """So that tokens can be shown without the model."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        with files.replacing(folder / manifest.TOKENIZER) as partial:
            partial.write_text(backend.to_str(), "utf-8")
