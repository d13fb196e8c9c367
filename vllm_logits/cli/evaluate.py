"""`vllm-logits eval`: lm-evaluation-harness, with our back end."""

import dataclasses
import os
from typing import Annotated, Any

import typer
from typer import Option

from vllm_logits.cli import engine
from vllm_logits.cli.terminal import reporting_any, without_secrets
from vllm_logits.client.address import withhold_login


def evaluate(
    context: typer.Context,
    model: engine.Model,
    server: Annotated[str | None, Option(metavar="URL", help="A running vllm serve.")] = None,
    api_key: engine.ApiKey = None,
    verbose: engine.Verbose = False,
) -> None:
    """Run lm-evaluation-harness's tasks, as in: eval MODEL --tasks arc_easy --num_fewshot 5

    It takes every flag of `lm-eval run`. Other flags go to vLLM's engine, such as --dtype.
    """
    engine.check_not_a_flag(model)
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Results go to stdout.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if verbose else "ERROR")
    with reporting_any(verbose):
        from vllm_logits.integrations.lm_eval import command

        flags, others = command.parse(context.args)
        # Secrets stay out of the model's arguments, which the harness logs and saves.
        if server is None:
            engine.announce(model)
            engine.keep_in_process()
            model_args = _changed_arguments(model, others)
            if isinstance(token := model_args.pop("hf_token", None), str):
                os.environ["HF_TOKEN"] = token
        elif others:
            flag = without_secrets(others[0])
            raise ValueError(f"{flag} is no flag of the harness, and --server takes no other.")
        else:
            os.environ.update({"VLLM_API_KEY": api_key} if api_key else {})
            model_args = {"base_url": withhold_login(server)}
        command.run(flags, {"pretrained": model} | model_args)


def _changed_arguments(model: str, flags: list[str]) -> dict[str, Any]:
    """Returns the engine's flags as arguments of `LLM`, without those that have their default."""
    if not flags:
        return {}
    given, usual = (engine.engine_args(model, words) for words in (flags, ["--model", model]))
    values = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    return {name: value for name, value in values.items() if value != getattr(usual, name)}
