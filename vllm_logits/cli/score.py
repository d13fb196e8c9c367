"""`vllm-logits score`: how a model rates each token of a text."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from typer import Argument, Option

from vllm_logits.checks import OptionError
from vllm_logits.cli import engine, report
from vllm_logits.cli.terminal import check_writable, engine_log, fail, reporting, say
from vllm_logits.client.backend import ServerBackend
from vllm_logits.dump import model_info
from vllm_logits.dump.readers.formats import open_text
from vllm_logits.logits import Logits
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.scoring.arguments import Windows, read_windows
from vllm_logits.scoring.engine_backend import score as score_on
from vllm_logits.tokens import Encoder, Input

_MOST_TABLE_ROWS = 1000  # This limits the table only with --file or --window.


def score(
    context: typer.Context,
    model: engine.Model,
    text: Annotated[str | None, Argument(help="The text to score; - reads standard input.")] = None,
    file: Annotated[
        Path | None, Option(metavar="PATH", help="Read the text from a file instead.")
    ] = None,
    window: engine.Window = None,
    stride: engine.Stride = None,
    top_k: Annotated[int, Option(min=1, help="Alternatives for each token.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the rows, for Logits.load.")
    ] = None,
    server: engine.Server = None,
    api_key: engine.ApiKey = None,
    verbose: engine.Verbose = False,
) -> None:
    """Show each token's logit, probability, rank, entropy and best alternatives.

    Flags after TEXT that are not listed here go to vLLM's engine, such as --dtype bfloat16.
    """
    flags = context.args
    if file is not None and text is not None and text.startswith("-") and text != "-":
        flags, text = [text, *flags], None  # With no TEXT, vLLM's first flag takes its place.
    with reporting():
        text, windows = read_text(text, file), read_windows(window, stride)
    if save is not None:
        check_writable(save)
    if server and flags:
        fail("--server takes none of the engine's flags.")
    with engine_log(verbose) as terminal:
        if server:
            backend = engine.connect(server, api_key, model, lambda line: say(line, terminal))
            tokenizer, token_ids, logits = _run_on_server(backend, model, text, top_k, windows)
        else:
            engine.announce(model, terminal)
            tokenizer, token_ids, logits = _run(model, text, top_k, windows, flags, terminal)
    if as_json:
        scored = report.describe(logits, token_ids, tokenizer)
        print(json.dumps({"format_version": 1, "model": model} | scored, indent=2, allow_nan=False))
    elif len(token_ids) > _MOST_TABLE_ROWS and (file or windows):
        say(f"Past {_MOST_TABLE_ROWS:,} tokens there is no table. --json and --save have all.")
        report.show_summary(len(token_ids), report.perplexity(logits))
    else:
        report.show(report.describe(logits, token_ids, tokenizer))
    if save is not None:
        with reporting():
            logits.save(save)
        say(f"Saved {logits!r} to {save}")


def read_text(argument: str | None, file: Path | None) -> str:
    if file is not None and argument is None:
        raw = file.read_bytes()
    elif file is None and argument is not None:
        raw = sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)
    else:
        fail("Give the text to score in one way: as TEXT, as - for standard input, or with --file.")
    try:
        text = open_text(io.BytesIO(raw), newline="").read()
        text.encode()  # This fails on the lone surrogates that stand for bad bytes.
    except UnicodeError as error:
        fail(f"The text is not UTF-8 ({error}). Convert it, with iconv for example.")
    if file is not None and "\0" in text:
        fail(f"{file} holds NUL characters, as UTF-16 and binary files do. Convert it to UTF-8.")
    if not text:
        fail("The text is empty. Give at least one character to score.")
    return text if file is None else text.replace("\r\n", "\n")


def _run_on_server(
    server: ServerBackend, model: str, text: str, top_k: int, windows: Windows | None
) -> tuple[Any, list[int], Logits]:
    info = model_info.of_server(server, model, model)
    token_ids = info.encode(Input(text)).ids.tolist()
    size, stride = windows or (len(token_ids), len(token_ids))
    if min(size, len(token_ids)) > info.max_tokens:
        raise _too_long(len(token_ids), info.max_tokens)
    [rows] = server.client.score(token_ids, window=size, stride=stride, top_k=top_k)
    return info.tokenizer, token_ids, rows


def _run(
    model: str, text: str, top_k: int, windows: Windows | None, flags: list[str], terminal: TextIO
) -> tuple[Any, list[int], Logits]:
    args = engine.engine_args(model, flags, enforce_eager=True, max_num_seqs=1)
    # The tokenizer comes first, so that the engine reserves a cache for this text alone.
    tokenizer = chat_renderer.tokenizer_of(args.create_model_config())
    token_ids = Encoder(lambda: tokenizer)(Input(text)).ids.tolist()
    size, stride = windows or (len(token_ids), len(token_ids))
    if args.max_model_len is None:
        args.max_model_len = min(size, len(token_ids)) + 1  # vLLM generates one more.
    if len(token_ids) > size:
        say(f"Scoring {len(token_ids):,} tokens in windows of {size:,} ...", terminal)
    try:
        with engine.running(args) as llm:
            [rows] = score_on(llm, token_ids, window=size, stride=stride, top_k=top_k)
            return tokenizer, token_ids, rows
    except ValueError as error:
        wanted, args.max_model_len = args.max_model_len, None
        if wanted <= (limit := args.create_model_config().max_model_len):
            raise
        raise _too_long(len(token_ids), limit - 1) from error


def _too_long(count: int, most: int) -> OptionError:
    return OptionError(
        f"The text has {count:,} tokens,",
        f"and this model can score {most:,} at a time. Give that, or fewer, as --window.",
    )
