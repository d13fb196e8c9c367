"""`vllm-logits dump`: a corpus in, a resumable store of logits out."""

import enum
import functools
import itertools
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from vllm_logits.checks import OptionError
from vllm_logits.cli import engine, scorers
from vllm_logits.cli.terminal import engine_log, fail, printable, reporting
from vllm_logits.dump import formats, job
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.examples import columns_of
from vllm_logits.dump.writer import Writer
from vllm_logits.request.options import View

_view = functools.partial(Option, rich_help_panel="What to keep of each row")
_input = functools.partial(Option, rich_help_panel="Input")
_where = functools.partial(Option, rich_help_panel="Where to run")


class OnError(enum.StrEnum):
    stop = "stop"
    skip = "skip"


def dump(
    context: typer.Context,
    model: engine.Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="Files, folders or globs.")],
    out: Annotated[str, typer.Argument(help="The store's folder.")],
    top_k: Annotated[int | None, _view(help="The highest K logits, and their ids.")] = None,
    dense: Annotated[bool, _view("--dense", help="Every logit.")] = False,
    hidden: Annotated[bool, _view("--hidden", help="Hidden states, and the head.")] = False,
    gather: Annotated[str | None, _view(metavar="ID,ID", help="These tokens' logits.")] = None,
    sample: Annotated[int | None, _view(help="N draws from the distribution.")] = None,
    seed: Annotated[int | None, _view(help="Seeds the draws; 0 by default.")] = None,
    max_pool: Annotated[bool, _view("--max-pool", help="Each token's highest logit.")] = False,
    start: Annotated[int, _view(help="The first position; negative counts from the end.")] = 0,
    temperature: Annotated[float, _view(help="Of the statistics and the draws.")] = 1.0,
    store_dtype: Annotated[str | None, _view(help="float32, bfloat16 or float16.")] = None,
    column: Annotated[str | None, _input(metavar="NAME", help="Or PROMPT,COMPLETION.")] = None,
    kind: Annotated[str | None, _input("--format", help=", ".join(formats.KINDS))] = None,
    truncate: Annotated[bool, _input("--truncate", help="Cut over-long records.")] = False,
    on_error: Annotated[OnError, _input(help="What to do at a bad record.")] = OnError.stop,
    server: Annotated[str | None, _where(metavar="URL", help="A running vllm serve.")] = None,
    api_key: Annotated[str | None, _where(envvar="VLLM_API_KEY", help="The server's.")] = None,
    head: Annotated[Path | None, _where(help="The head, for --hidden with --server.")] = None,
    ray: Annotated[bool, _where("--ray", help="Several engines, on Ray.")] = False,
    replicas: Annotated[int | None, _where(min=1, help="By default, all that fit.")] = None,
    shard_mib: Annotated[float, Option(min=0.001, help="A shard's size.")] = 128,
    verbose: engine.Verbose = False,
) -> None:
    """Score a corpus, and keep its logits. If it is interrupted, run the same command again.

    Flags after OUT that are not listed here go to vLLM's engine, such as --dtype bfloat16.
    """
    # A glob that the shell expanded gives several inputs.
    more = list(itertools.takewhile(lambda word: not word.startswith("-"), context.args))
    paths, flags = [source, out, *more], context.args[len(more) :]
    patterns, folder = paths[:-1], paths[-1]
    for word in (model, *patterns, folder):
        engine.check_not_a_flag(word)
    view = _read_view(
        top_k=top_k,
        dense=dense,
        hidden=hidden,
        gather=gather and [int(x) if x.strip().isdecimal() else x for x in gather.split(",")],
        sample=sample,
        seed=seed,
        max_pool=max_pool,
        start=start,
        temperature=temperature,
        dtype=store_dtype,
    )
    columns = [formats.normal_name(name) for name in column.split(",")] if column else []
    for wrong, message in (
        (len(columns) > 2, "--column takes one name, or PROMPT,COMPLETION."),
        (kind not in (None, *formats.KINDS), f"--format is one of {', '.join(formats.KINDS)}."),
        (server and (ray or flags), "--server takes neither --ray nor the engine's flags."),
        (replicas and not ray, "--replicas needs --ray."),
        (
            bool(server and hidden) != bool(head),
            "--hidden with --server needs --head, and nothing else does. "
            "`vllm-logits head` writes it.",
        ),
    ):
        if wrong:
            fail(message)
    options = job.Options(view, kind, columns, truncate, on_error == "skip", shard_mib * 2**20)

    with reporting():
        corpus = Corpus(patterns, kind, columns_of(columns), Path(folder))
        writer = Writer(Path(folder))
    with writer, engine_log(verbose) as terminal:
        if server:
            teacher, run = scorers.on_server(server, api_key, model, view, head)
        else:
            engine.announce(model, terminal)
            teacher, run = scorers.on_engines(model, flags, view, ray, replicas)
        try:
            summary = job.dump(writer, corpus, teacher, options, run, terminal)
        except OSError as error:
            raise OSError(f"{error}. Once that is mended, the same command resumes.") from error
    print("\n".join(map(printable, summary.splitlines())))


def _read_view(**options: Any) -> View:
    try:
        return View(**options)
    except OptionError as error:
        flag = error.option.replace("_", "-").replace("dtype", "store-dtype")
        fail(f"--{flag} {error.problem}")
