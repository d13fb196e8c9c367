"""The three places where `dump` can run: an engine here, a server, or engines on Ray."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_logits.cli import engine
from vllm_logits.cli.terminal import needing
from vllm_logits.client import ServerError
from vllm_logits.dump import local, sparse
from vllm_logits.dump.blocks import Block
from vllm_logits.dump.examples import Example, example_of
from vllm_logits.dump.job import Run
from vllm_logits.dump.readers.items import BadRecord
from vllm_logits.dump.runners import pipeline
from vllm_logits.dump.server import Server
from vllm_logits.dump.task import Task
from vllm_logits.dump.teacher import Teacher, revision_of
from vllm_logits.head import Head
from vllm_logits.logits import dtype_name
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.store import manifest
from vllm_logits.tokens import Input, Options, media


class NoHead(ValueError):
    """Hidden states would be of no use, as this model's head cannot be had."""


def on_server(
    url: str, api_key: str | None, model: str, task: Task, head_file: Path | None
) -> tuple[Teacher, Run]:
    server = Server(url, api_key, model, task)
    teacher, head = server.teacher(), None if head_file is None else Head.load(head_file)
    if head is None and task.view.hidden:
        try:
            head = server.head()
        except ServerError as error:
            advice = "Or give --head FILE, which `vllm-logits head` writes."
            raise ServerError(f"--hidden needs the head. {error} {advice}") from error
    served = (teacher.observed or {}).get("head_id")
    if head is not None and served not in (None, head.id):
        raise ValueError(
            f"--head is {head.id}, but the server's head is {served}. Write it with the server's "
            "--revision and --dtype."
        )

    def run(blocks: Iterator[Block], folder: Path, *reporting: Any) -> None:
        if head is not None:
            head.save(folder / manifest.HEAD)
        score = _checked_and_wrapped(server.score, task, _background(teacher, task), folder)
        pipeline.run(blocks, score, folder, *reporting)

    return teacher, run


def on_engines(
    model: str, flags: list[str], task: Task, ray: bool, replicas: int | None
) -> tuple[Teacher, Run]:
    args = engine.engine_args(model, flags)
    teacher = _teacher(model, args, task)

    def run_here(*work: Any) -> None:
        with engine.running(args) as llm:
            on_llm(llm, teacher, task)(*work)

    def run_on_ray(blocks: Iterator[Block], folder: Path, commit: Any, advance: Any) -> None:
        with needing("ray"):
            from vllm_logits.dump.runners import cluster
        device = os.environ.get("LOGITS_DEVICE", "")
        gpus = args.tensor_parallel_size * args.pipeline_parallel_size * (device.lower() != "cpu")
        work = (task, _background(teacher, task), folder.absolute())
        start = functools.partial(_start_replica, model, flags, device, *work)
        cluster.run(blocks, start, folder, commit, advance, replicas, gpus)

    return teacher, run_on_ray if ray else run_here


def on_llm(llm: Any, teacher: Teacher, task: Task) -> Run:
    def run(blocks: Iterator[Block], folder: Path, *reporting: Any) -> None:
        score = _scorer(llm, task, _background(teacher, task), folder)
        pipeline.run(blocks, score, folder, *reporting)

    return run


def _teacher(model: str, args: Any, task: Task) -> Teacher:
    encoder = chat_renderer.encoder_of_model(
        config := args.create_model_config(), task.chat_template
    )
    settings = {"dtype": dtype_name(config.dtype), "quantization": config.quantization}
    settings |= {"kv_cache_dtype": args.kv_cache_dtype, "hf_overrides": args.hf_overrides or None}
    return Teacher(
        name=model,
        revision=revision_of(model, args.revision),
        tokenizer=encoder.texts.tokenizer,
        encode=encoder,
        placeholders=media.placeholder_ids(config.hf_config),
        vocab_size=config.get_vocab_size(),
        hidden_size=config.get_hidden_size(),
        max_model_len=config.max_model_len,
        dtype=config.dtype,
        engine=settings,
    )


def _start_replica(model: str, flags: list[str], device: str, *work: Any) -> pipeline.Scorer:
    os.environ["LOGITS_DEVICE"] = device
    args = engine.engine_args(model, flags)
    if args.tensor_parallel_size * args.pipeline_parallel_size > 1:
        args.distributed_executor_backend = "mp"  # on the GPUs that Ray gave this replica
    return _scorer(engine.start(args), *work)


def _scorer(llm: Any, task: Task, background: list[list[int]], folder: Path) -> pipeline.Scorer:
    if task.view.hidden:
        try:
            head = Head.from_llm(llm)
        except ValueError as error:
            raise NoHead(str(error)) from error
        head.save(folder / manifest.HEAD)
    # As on a server, sampling starts from the model's own generation_config.json.
    usual = llm.model_config.get_diff_sampling_param() if task.generate else {}
    task = dataclasses.replace(task, sampling=usual | task.sampling)

    def score(examples: Iterable[Example]) -> Iterator[pipeline.Result]:
        return (local.answer if task.generate else local.score)(llm, task, examples)

    return _checked_and_wrapped(score, task, background, folder)


def _background(teacher: Teacher, task: Task) -> list[list[int]]:
    texts = sparse.BACKGROUND_TEXTS if task.sparse else ()
    options = Options(for_retrieval=True)
    encoded = (teacher.encode(Input(text, None, options)) for text in texts)
    return [tokens.ids[: teacher.max_tokens].tolist() for tokens in encoded]


def _checked_and_wrapped(
    score: pipeline.Scorer, task: Task, background: list[list[int]], folder: Path
) -> pipeline.Scorer:
    """Tries one token, whose refusal is the command's fault and no record's. Adds --sparse."""
    trial = example_of([0])
    if task.generate:
        rows = max(1, task.sampling.get("min_tokens", 1))
        trial = dataclasses.replace(trial, positions=trial.positions.repeat(rows))
    for result in score([trial]):
        if isinstance(result, BadRecord):
            raise result
    return sparse.with_vectors(score, task.sparse, background, folder) if task.sparse else score
