"""The three places where `dump` can run: an engine here, a server, or engines on Ray."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_logits.cli import engine
from vllm_logits.cli.terminal import needing
from vllm_logits.dump import pipeline
from vllm_logits.dump.blocks import Block
from vllm_logits.dump.job import Run
from vllm_logits.dump.server import Server
from vllm_logits.dump.teacher import Teacher, revision_of
from vllm_logits.head import Head
from vllm_logits.logits import dtype_name
from vllm_logits.request.options import View
from vllm_logits.store import manifest


def on_server(
    url: str, api_key: str | None, model: str, view: View, head_file: Path | None
) -> tuple[Teacher, Run]:
    server, head = Server(url, api_key, model), None if head_file is None else Head.load(head_file)

    def run(blocks: Iterator[Block], folder: Path, *reporting: Any) -> None:
        if head is not None:
            head.save(folder / manifest.HEAD)
        pipeline.run(blocks, functools.partial(server.score, view, head), folder, *reporting)

    return server.teacher(), run


def on_engines(
    model: str, flags: list[str], view: View, ray: bool, replicas: int | None
) -> tuple[Teacher, Run]:
    args = engine.engine_args(model, flags)
    config = args.create_model_config()
    settings = {"dtype": dtype_name(config.dtype), "quantization": config.quantization}
    settings |= {"kv_cache_dtype": args.kv_cache_dtype, "hf_overrides": args.hf_overrides or None}
    teacher = Teacher(
        model,
        revision_of(model, args.revision),
        engine.tokenizer(args),
        config.get_vocab_size(),
        config.get_hidden_size(),
        config.max_model_len,
        config.dtype,
        settings,
    )

    def run_here(*work: Any) -> None:
        with engine.running(args) as llm:
            on_llm(llm, view)(*work)

    def run_on_ray(blocks: Iterator[Block], folder: Path, commit: Any, advance: Any) -> None:
        with needing("ray"):
            from vllm_logits.dump import cluster
        device = os.environ.get("LOGITS_DEVICE", "")
        gpus = args.tensor_parallel_size * args.pipeline_parallel_size * (device.lower() != "cpu")
        start = functools.partial(_start_replica, model, flags, view, folder.absolute(), device)
        cluster.run(blocks, start, folder, commit, advance, replicas, gpus)

    return teacher, run_on_ray if ray else run_here


def on_llm(llm: Any, view: View) -> Run:
    def run(blocks: Iterator[Block], folder: Path, *reporting: Any) -> None:
        pipeline.run(blocks, _scorer(llm, view, folder), folder, *reporting)

    return run


def _start_replica(
    model: str, flags: list[str], view: View, folder: Path, device: str
) -> pipeline.Scorer:
    os.environ["LOGITS_DEVICE"] = device
    args = engine.engine_args(model, flags)
    if args.tensor_parallel_size * args.pipeline_parallel_size > 1:
        args.distributed_executor_backend = "mp"  # on the GPUs that Ray gave this replica
    return _scorer(engine.start(args), view, folder)


def _scorer(llm: Any, view: View, folder: Path) -> pipeline.Scorer:
    if view.hidden:
        Head.from_llm(llm).save(folder / manifest.HEAD)
    return lambda examples: engine.prompt_logits(
        llm, ((example.token_ids.tolist(), example.options(view)) for example in examples)
    )
