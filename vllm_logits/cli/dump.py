"""`vllm-logits dump`: a corpus in, a resumable store of logits out."""

import enum
import functools
import itertools
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vllm_logits.cli import dump_flags, engine, scorers
from vllm_logits.cli.terminal import engine_log, fail, printable, reporting, say
from vllm_logits.dump import job
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import formats
from vllm_logits.dump.readers.corpus import Corpus
from vllm_logits.dump.readers.items import normal_name
from vllm_logits.dump.records import layouts
from vllm_logits.dump.task import Task
from vllm_logits.dump.writer import Writer
from vllm_logits.scoring.inputs import read_windows

NO_HEAD_STATUS = 3  # by which `compare` knows to ask for dense rows instead

_rows = functools.partial(Option, rich_help_panel="Which rows")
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
    sparse: Annotated[int | None, _view(min=1, help="Only a record's best N weights.")] = None,
    temperature: Annotated[
        float, _view(help="The temperature of the statistics and the draws.")
    ] = 1.0,
    store_dtype: Annotated[str | None, _view(help="float32, bfloat16 or float16.")] = None,
    start: Annotated[int, _rows(help="The first position; negative counts from the end.")] = 0,
    assistant_only: Annotated[
        bool,
        _rows("--assistant-only", help="Keep only the rows that predict the assistant's tokens."),
    ] = False,
    window: Annotated[int | None, _rows(min=1, help="Score long records in windows.")] = None,
    stride: Annotated[
        int | None, _rows(min=1, help="The step between windows; by default, half of one.")
    ] = None,
    generate: Annotated[
        int | None,
        _rows(min=1, help="Let the model answer with up to N tokens, and keep those rows."),
    ] = None,
    sampling: Annotated[
        str | None,
        _rows(metavar="JSON", help='Sampling options for --generate, such as {"top_p": 0.9}.'),
    ] = None,
    column: Annotated[
        str | None, _input(metavar="NAME", help="The field to read, or two as PROMPT,COMPLETION.")
    ] = None,
    ignore: Annotated[
        str | None, _input(metavar="NAME,NAME", help="Fields to treat as if they were not there.")
    ] = None,
    id_column: Annotated[
        str | None, _input(metavar="NAME", help="The field that holds each record's id.")
    ] = None,
    split: Annotated[
        str | None, _input(metavar="NAME,NAME", help="The splits to read, if a folder has several.")
    ] = None,
    exclude: Annotated[
        list[str] | None, _input(metavar="GLOB", help="Files to leave out. It may be repeated.")
    ] = None,
    kind: Annotated[str | None, _input("--format", help=", ".join(formats.KINDS))] = None,
    encoding: Annotated[
        str | None, _input(metavar="NAME", help="The files' encoding, if it is not Unicode.")
    ] = None,
    template_kwargs: Annotated[
        str | None, _input(metavar="JSON", help="Variables for the chat template.")
    ] = None,
    chat_template: Annotated[
        Path | None, _input(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None,
    allow_dropped: Annotated[
        bool, _input("--allow-dropped", help="Accept what the chat template leaves out.")
    ] = False,
    add_eos: Annotated[
        bool, _input("--add-eos", help="End each text or text completion with EOS.")
    ] = False,
    no_special_tokens: Annotated[
        bool, _input("--no-special-tokens", help="Add no BOS to a text.")
    ] = False,
    truncate: Annotated[bool, _input("--truncate", help="Cut over-long records.")] = False,
    on_error: Annotated[OnError, _input(help="What to do at a bad record.")] = OnError.stop,
    server: Annotated[
        str | None, _where(metavar="URL", help="A running vllm serve, or Dynamo.")
    ] = None,
    api_key: Annotated[str | None, _where(envvar="VLLM_API_KEY", help="The server's.")] = None,
    head: Annotated[Path | None, _where(help="For --hidden, if the server offers none.")] = None,
    ray: Annotated[bool, _where("--ray", help="Several engines, on Ray.")] = False,
    replicas: Annotated[
        int | None, _where(min=1, help="How many engines; by default, all that fit.")
    ] = None,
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
    view = dump_flags.view(
        sparse,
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
    with reporting():
        windows = read_windows(window, stride)
    task = Task(
        view=view,
        columns=dump_flags.columns(column),
        ignored=dump_flags.names(ignore),
        id_column=id_column and normal_name(id_column),
        truncate=truncate,
        add_eos=add_eos,
        allow_dropped=allow_dropped,
        chat_template=dump_flags.chat_template(chat_template),
        special_tokens=not no_special_tokens,
        template_kwargs=dump_flags.json_object("--template-kwargs", template_kwargs),
        assistant_only=assistant_only,
        windows=windows,
        generate=generate,
        sampling=dump_flags.json_object("--sampling", sampling),
        sparse=sparse,
    )
    dump_flags.check_task(task)
    dump_flags.check_encoding(encoding)
    for wrong, message in (
        (kind not in (None, *formats.KINDS), f"--format is one of {', '.join(formats.KINDS)}."),
        (server and (ray or flags), "--server takes neither --ray nor the engine's flags."),
        (replicas and not ray, "--replicas needs --ray."),
        (head and not (server and hidden), "--head goes only with --hidden and --server."),
    ):
        if wrong:
            fail(message)
    skip, shard_bytes = on_error == "skip", shard_mib * 2**20
    options = job.Options(
        task=task, kind=kind, encoding=encoding, skip=skip, shard_bytes=shard_bytes
    )

    with reporting():
        reading, splits = layouts.reading(task, encoding), dump_flags.names(split)
        corpus = Corpus(patterns, kind, reading, Path(folder), splits, exclude or ())
        writer = Writer(Path(folder))
    with writer, engine_log(verbose) as terminal:
        if server:
            teacher, run = scorers.on_server(server, api_key, model, task, head)
        else:
            engine.announce(model, terminal)
            teacher, run = scorers.on_engines(model, flags, task, ray, replicas)
        progress = Progress(terminal, functools.partial(say, terminal=terminal))
        try:
            summary = job.dump(writer, corpus, teacher, options, run, progress)
        except scorers.NoHead as error:
            say(f"Error: {error}", terminal)
            raise typer.Exit(NO_HEAD_STATUS) from None
        except OSError as error:
            raise OSError(f"{error}. Once that is mended, the same command resumes.") from error
    print("\n".join(map(printable, summary)))
