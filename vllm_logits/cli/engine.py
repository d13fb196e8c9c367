"""Starts vLLM for a command."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TextIO

import torch
import typer

from vllm_logits.cli.terminal import fail, say
from vllm_logits.logits import Logits

_STEPS_AHEAD = 4  # of work that waits in the engine

Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log.")]


def check_not_a_flag(argument: str) -> None:
    if argument.startswith("-"):
        fail(
            f"{argument} is out of place. Put the command's arguments first, and vLLM's flags last."
        )


def announce(model: str, terminal: TextIO | None = None) -> None:
    """Call before vLLM is imported. This is the one place that picks the CPU fallback unasked."""
    check_not_a_flag(model)
    if not os.environ.get("LOGITS_DEVICE") and torch.accelerator.device_count() == 0:
        say("No GPU found: using the slow CPU fallback (LOGITS_DEVICE=cpu).", terminal)
        os.environ["LOGITS_DEVICE"] = "cpu"
    say(f"Loading {model} ...", terminal)


def engine_args(model: str, arguments: list[str], **defaults: Any) -> Any:
    """vLLM's `EngineArgs`, from the flags that `vllm serve` takes for its engine."""
    from vllm import EngineArgs

    if not arguments:
        return EngineArgs(model=model, **defaults)
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def reject(message: str) -> None:
        raise typer.BadParameter(f"{message} (quote a text that has spaces)")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.set_defaults(model=model, **defaults)
    parser.error = reject
    return EngineArgs.from_cli_args(parser.parse_args(arguments))


def tokenizer(args: Any) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        args.tokenizer or args.model,
        revision=args.tokenizer_revision or args.revision,
        trust_remote_code=args.trust_remote_code,
    )


def start(args: Any) -> Any:
    from vllm import LLM

    # In this process, it starts sooner, and cannot outlive a command that is killed.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return LLM.from_engine_args(args)


@contextlib.contextmanager
def running(args: Any) -> Iterator[Any]:
    llm = start(args)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm: Any, text: str, ask: dict[str, Any], tokens: int) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, extra_args={"logits": ask}
    )
    [output] = llm.generate(text, params, use_tqdm=False)
    _check_finished(output)
    return output


def prompt_logits(
    llm: Any, prompts: Iterable[tuple[list[int], dict[str, Any]]]
) -> Iterator[Logits]:
    """Each prompt's rows for its view, in order. Takes prompts only as the engine has room."""
    from vllm import SamplingParams

    engine, remaining = llm.llm_engine, iter(prompts)
    limits = engine.vllm_config.scheduler_config
    sizes: dict[str, int] = {}  # of the requests not yet yielded, oldest first
    done: dict[str, Logits] = {}
    tokens = 0
    while True:
        while len(sizes) < _STEPS_AHEAD * limits.max_num_seqs and (
            len(sizes) < 2 or tokens < _STEPS_AHEAD * limits.max_num_batched_tokens
        ):
            if (item := next(remaining, None)) is None:
                break
            ask, request_id = {"logits": {"prompt": item[1]}}, uuid.uuid4().hex
            params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=ask)
            [prompt] = llm.renderer.render_cmpl([{"prompt_token_ids": item[0]}])
            engine.add_request(request_id, prompt, params)
            sizes[request_id] = len(item[0])
            tokens += len(item[0])
        if not sizes:
            return
        for output in engine.step():
            _check_finished(output)
            done[output.request_id] = output.prompt_logits
        while (oldest := next(iter(sizes), "")) in done:
            tokens -= sizes.pop(oldest)
            yield done.pop(oldest)


def _check_finished(output: Any) -> None:
    if output.outputs[0].finish_reason == "error":
        raise RuntimeError(output.outputs[0].stop_reason)
