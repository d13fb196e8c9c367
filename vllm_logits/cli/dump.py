"""`vllm-logits dump`: starts or finds a model, and runs the code of `write_store` on it."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from vllm_logits.checks import OptionError
from vllm_logits.cli import engine
from vllm_logits.cli.terminal import engine_log, fail, needing, reporting, say
from vllm_logits.dump import blocks, job, model_info
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import formats, open_corpus
from vllm_logits.dump.records import layouts
from vllm_logits.dump.runners import pipeline
from vllm_logits.dump.runners.scorer import NoHead
from vllm_logits.dump.task import OPTIONS, flag_of, read_task
from vllm_logits.dump.writer import Writer
from vllm_logits.escaping import printable
from vllm_logits.scoring.engine_backend import EngineBackend

NO_HEAD_STATUS = 3  # This exit status tells `compare` to ask for dense rows instead.

_rows = functools.partial(Option, rich_help_panel="Which rows")
_view = functools.partial(Option, rich_help_panel="What to keep of each row")
_input = functools.partial(Option, rich_help_panel="Input")
_where = functools.partial(Option, rich_help_panel="Where to run")


def dump(
    context: typer.Context,
    model: engine.Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="Files, folders or globs.")],
    out: Annotated[str, typer.Argument(help="The store's folder.")],
    top_k: Annotated[int | None, _view(help="The highest K logits, and their ids.")] = None,
    dense: Annotated[bool, _view("--dense", help="Every logit.")] = False,
    hidden: Annotated[bool, _view("--hidden", help="Hidden states, and the head.")] = False,
    layers: Annotated[
        str | None, _view(metavar="K,K", help="The residual stream after K blocks; -1 is the last.")
    ] = None,
    lens: Annotated[int | None, _view(metavar="K", help="Take the logits from layer K.")] = None,
    gather: Annotated[str | None, _view(metavar="ID,ID", help="These tokens' logits.")] = None,
    sample: Annotated[int | None, _view(help="N draws from the distribution.")] = None,
    seed: Annotated[int | None, _view(help="Seeds the draws; 0 by default.")] = None,
    max_pool: Annotated[bool, _view("--max-pool", help="Each token's highest logit.")] = False,
    sparse: Annotated[int | None, _view(help="Only a record's best N weights.")] = None,
    temperature: Annotated[
        float, _view(help="The temperature of the statistics and the draws.")
    ] = 1.0,
    store_dtype: Annotated[str | None, _view(help="float32, bfloat16 or float16.")] = None,
    keep: Annotated[
        str | None, _input(metavar="NAME,NAME", help="Fields to carry along, as record.fields.")
    ] = None,
    start: Annotated[int, _rows(help="The first position; negative counts from the end.")] = 0,
    assistant_only: Annotated[
        bool, _rows("--assistant-only", help="Keep only the rows of the assistant's tokens.")
    ] = False,
    all_positions: Annotated[
        bool, _rows("--all-positions", help="With --layers: keep the prompt's rows too.")
    ] = False,
    window: engine.Window = None,
    stride: engine.Stride = None,
    generate: Annotated[
        int | None, _rows(help="Keep the rows of an answer of up to N tokens.")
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
    format: Annotated[str | None, _input(help=", ".join(formats.KINDS))] = None,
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
    on_error: Annotated[
        Literal["stop", "skip"], _input(help="What to do at a bad record.")
    ] = "stop",
    server: Annotated[
        str | None, _where(metavar="URL", help="A running vllm serve, or Dynamo.")
    ] = None,
    api_key: engine.ApiKey = None,
    head: Annotated[Path | None, _where(help="The LM head, if the server offers none.")] = None,
    ray: Annotated[bool, _where("--ray", help="Several engines, on Ray.")] = False,
    replicas: Annotated[
        int | None, _where(min=1, help="How many engines; by default, all that fit.")
    ] = None,
    shard_mib: Annotated[float, Option(min=0.001, help="A shard's size, uncompressed.")] = 128,
    no_compress: Annotated[
        bool, Option("--no-compress", help="Store top-k and sampled rows as plain tensors.")
    ] = False,
    verbose: engine.Verbose = False,
) -> None:
    """Score a corpus, and keep its logits. If it is interrupted, run the same command again.

    Flags after OUT that are not listed here go to vLLM's engine, such as --dtype bfloat16.
    """
    # The shell expands a glob into several inputs, so the store is the last word before any flag.
    more = list(itertools.takewhile(lambda word: not word.startswith("-"), context.args))
    paths, flags = [source, out, *more], context.args[len(more) :]
    patterns, folder = paths[:-1], paths[-1]
    for word in (model, *patterns, folder):
        engine.check_not_a_flag(word)
    tokenizer, flags = engine.take_flag(flags, "--tokenizer") if server else (None, flags)
    for is_wrong, message in (
        (server and (ray or flags), "--server takes neither --ray nor the engine's flags."),
        (replicas and not ray, "--replicas needs --ray."),
        (head and not server, "--head goes only with --server, and --hidden or --layers."),
    ):
        if is_wrong:
            fail(message)
    options = {name: x for name, x in context.params.items() if name in OPTIONS}
    lists = {"gather": gather, "layers": layers}
    options |= {name: engine.numbers(text) for name, text in lists.items() if text is not None}
    with reporting():
        try:
            task = read_task(options)
        except OptionError as error:
            fail(f"{flag_of(error.option)} {error.problem}")
        corpus = open_corpus(list(map(Path, patterns)), layouts.reading(task), Path(folder))
        writer = Writer(Path(folder))

    with writer, engine_log(verbose) as terminal, contextlib.ExitStack() as stack:
        progress, run, encode_all = Progress(terminal), None, blocks.encode_here
        if server:
            # Each generated answer has its own seed, and so needs a request of its own.
            slots = {"max_concurrency": 256} if generate else {}
            backend = engine.connect(server, api_key, model, progress.say, **slots)
            info = model_info.of_server(backend, model, tokenizer or model)
        else:
            engine.announce(model, terminal)
            offered = [*map(int, task.view.layers or ()), *([] if lens is None else [lens])]
            make_args = functools.partial(_engine_args, model, flags, offered)
            info = _model_info(args := make_args(), model, task.chat_template)
            run = functools.partial(_run_here, args)
            if ray:
                cluster = _cluster(args, make_args, model, task.chat_template, replicas)
                run, encode_all = stack.enter_context(cluster).run, cluster.encode_all
        try:
            summary = job.dump(writer, corpus, task, info, progress, run, encode_all)
        except NoHead as error:
            say(f"Error: {error}", terminal)
            raise typer.Exit(NO_HEAD_STATUS) from None
        except OSError as error:
            raise OSError(f"{error}. Once that is mended, the same command resumes.") from error
    print("\n".join(map(printable, summary)))


def _engine_args(model: str, flags: list[str], layers: list[int]) -> Any:
    return engine.offer_layers(engine.engine_args(model, flags), layers)


def _run_here(args: Any, work: pipeline.Work) -> None:
    with engine.running(args) as llm:
        pipeline.run(work, EngineBackend(llm))


def _model_info(args: Any, name: str, chat_template: str | None) -> model_info.ModelInfo:
    config = args.create_model_config()
    return model_info.of_config(name, config, args.kv_cache_dtype, chat_template)


def _cluster(
    args: Any, make_args: Callable[[], Any], name: str, template: str | None, replicas: int | None
) -> Any:
    with needing("ray"):
        from vllm_logits.dump.runners.cluster import Cluster
    device = os.environ.get("LOGITS_DEVICE", "")
    ranks = args.tensor_parallel_size * args.pipeline_parallel_size

    def load_model_info() -> model_info.ModelInfo:
        os.environ["LOGITS_DEVICE"] = device
        return _model_info(make_args(), name, template)

    def start_replica() -> EngineBackend:
        os.environ["LOGITS_DEVICE"] = device
        own = make_args()
        if ranks > 1:  # Its ranks must be processes on the GPUs that Ray has given this replica.
            own.distributed_executor_backend = "mp"
        return EngineBackend(engine.start(own))

    return Cluster(
        load_model_info, start_replica, replicas, 0 if device.lower() == "cpu" else ranks
    )
