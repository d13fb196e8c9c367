"""One dump, from its checks to its summary."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from vllm_logits import files
from vllm_logits.dump.blocks import Block, Cutter
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.examples import Encoder, Example
from vllm_logits.dump.formats import InputError
from vllm_logits.dump.pipeline import Commit
from vllm_logits.dump.teacher import Teacher
from vllm_logits.dump.writer import Writer
from vllm_logits.memory import format_bytes
from vllm_logits.params import View, view_options
from vllm_logits.store import manifest
from vllm_logits.views import Column, check_vocabulary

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
    check_vocabulary(options.view, teacher.vocab_size)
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
    progress = _Progress(corpus.size, cutter.offset, terminal)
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


class _Progress:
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
