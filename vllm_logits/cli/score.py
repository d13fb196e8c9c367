"""`vllm-logits score`: how a model rates each token of a text."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vllm_logits.cli import engine, report
from vllm_logits.cli.terminal import check_writable, engine_log, fail, say
from vllm_logits.logits import Logits


def score(
    context: typer.Context,
    model: engine.Model,
    text: Annotated[str, typer.Argument(help="The text to score; - reads standard input.")],
    top_k: Annotated[int, typer.Option(min=1, help="Alternatives for each token.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the rows, for Logits.load.")
    ] = None,
    verbose: engine.Verbose = False,
) -> None:
    """Show each token's logit, probability, rank, entropy and best alternatives.

    Flags after TEXT that are not listed here go to vLLM's engine, such as --dtype bfloat16.
    """
    text = _read_text(text)
    if save is not None:
        check_writable(save)
    engine.announce(model)
    with engine_log(verbose):
        tokenizer, token_ids, logits = _run(model, text, top_k, context.args)
    scored = report.describe(logits, token_ids, tokenizer)
    if as_json:
        print(json.dumps({"format_version": 1, "model": model} | scored, indent=2, allow_nan=False))
    else:
        report.show(scored)
    if save is not None:
        try:
            logits.save(save)
        except OSError as error:
            fail(str(error))
        say(f"Saved {logits!r} to {save}")


def _read_text(argument: str) -> str:
    try:
        raw = sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        fail(f"The text is not UTF-8 ({error}). Convert it, with iconv for example.")
    if not text:
        fail("The text is empty. Give at least one character to score.")
    return text


def _run(model: str, text: str, top_k: int, flags: list[str]) -> tuple[Any, list[int], Logits]:
    args = engine.engine_args(model, flags, enforce_eager=True, max_num_seqs=1)
    # The tokenizer comes first, so that the engine reserves a cache for this text alone.
    tokenizer = engine.tokenizer(args)
    token_ids = tokenizer.encode(text)
    if args.max_model_len is None:
        args.max_model_len = len(token_ids) + 1  # vLLM always generates a token
    try:
        with engine.running(args) as llm:
            [rows] = engine.prompt_logits(llm, [(token_ids, {"top_k": top_k})])
            return tokenizer, token_ids, rows
    except ValueError as error:
        if "greater than the derived max_model_len" in str(error):
            raise ValueError(
                f"The text has {len(token_ids):,} tokens, more than this model takes. "
                "Score a shorter text."
            ) from error
        raise
