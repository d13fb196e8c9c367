"""One dump, from its checks to its summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from vllm_logits import files
from vllm_logits.dump.blocks import Block, Cutter
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.examples import Encoder, Example
from vllm_logits.dump.formats import InputError
from vllm_logits.dump.pipeline import Commit
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.teacher import Teacher
from vllm_logits.dump.writer import Writer
from vllm_logits.memory import format_bytes
from vllm_logits.request.columns import Column
from vllm_logits.request.options import View, view_options
from vllm_logits.request.spec import ViewSpec
from vllm_logits.store import manifest

# Scores the blocks into the folder, commits each in order, and reports each example.
Run = Callable[[Iterator[Block], Path, Commit, Callable[[Example], None]], None]


@dataclass(frozen=True)
class Options:
    view: View
    kind: str | None
    columns: list[str]
    truncate: bool
    skip: bool
    shard_bytes: float


def dump(
    writer: Writer, corpus: Corpus, teacher: Teacher, options: Options, run: Run, terminal: TextIO
) -> str:
    """Returns the summary. `run` is called only if there is work left."""
    ViewSpec.of(options.view, range(0), teacher.vocab_size)  # which checks it
    max_tokens = teacher.max_model_len - 1  # vLLM always generates one
    writer.begin(_settings(teacher, options, max_tokens), corpus.describe())
    if writer.manifest["complete"]:
        return _summary(writer, "It was already complete.")
    cutter = Cutter(corpus, writer.manifest["read"])
    writer.resume()
    _save_tokenizer(teacher.tokenizer, writer.folder)
    blocks = cutter.blocks(
        len(writer.manifest["shards"]),
        Encoder(
            teacher.tokenizer,
            options.view,
            options.columns,
            teacher.vocab_size,
            max_tokens,
            options.truncate,
        ),
        Column(teacher.dtype, (teacher.vocab_size,)),
        Column(teacher.dtype, (teacher.hidden_size,)),
        options.shard_bytes,
        options.skip,
    )
    progress = Progress(corpus.size, cutter.offset, terminal)
    try:
        # Before a model loads, so that input that is wrong throughout is refused at once.
        if (first := next(blocks, None)) is not None:
            run(_starting_with(first, blocks), writer.folder, writer.commit, progress.advance)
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
    writer.finish()
    return _summary(writer, progress.speed())


def _starting_with(first: Block, rest: Iterator[Block]) -> Iterator[Block]:
    yield first
    del first
    yield from rest


def _settings(teacher: Teacher, options: Options, max_tokens: int) -> dict[str, Any]:
    """All that decides a record's contents. A resumed run must have the same."""
    return {
        "model": teacher.name,
        "revision": teacher.revision,
        "engine": teacher.engine,
        "tokenizer": teacher.tokenizer_fingerprint(),
        "vocab_size": teacher.vocab_size,
        "view": view_options(options.view),
        "format": options.kind,
        "column": options.columns,
        "truncate": max_tokens if options.truncate else None,
    }


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """So that tokens can be shown without the model."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        with files.replacing(folder / manifest.TOKENIZER) as partial:
            partial.write_text(backend.to_str(), "utf-8")


def _summary(writer: Writer, ending: str) -> str:
    records, tokens, size = (
        manifest.total(writer.manifest, n) for n in ("records", "tokens", "bytes")
    )
    lines = [
        f"{writer.folder}: {records:,} records, {tokens:,} tokens, {format_bytes(size)} "
        f"({size / tokens:,.0f} bytes a token). {ending}"
    ]
    if rejected := writer.manifest["rejected"]:
        lines.append(f"Skipped {rejected:,} bad records: see {writer.folder / manifest.REJECTS}.")
    return "\n".join(lines)
