"""Runs the harness's own `run` command, for `vllm-logits eval`."""

import argparse
import re
from typing import Any

from lm_eval._cli.run import Run
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import setup_logging, simple_parse_args_string

from vllm_logits.client.address import withhold_login
from vllm_logits.integrations.lm_eval.model import NAME


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns the harness's flags, in which - may stand for _, and the words that are left."""
    commands = argparse.ArgumentParser(prog="lm-eval").add_subparsers()
    Run.create(commands)
    parser = commands.choices["run"]
    parser.allow_abbrev = parser.exit_on_error = False

    def respelled(word: str) -> str:
        name, equals, value = word.partition("=")
        own = "--" + name[2:].replace("-", "_")
        is_known = word.startswith("--") and own in parser._option_string_actions
        return own + equals + value if is_known else word

    for word in words:  # The harness would read vLLM's -tp as its own -t, with the value p.
        if re.fullmatch(r"-[a-z]{2,3}([.=].*)?", word, re.DOTALL):
            raise ValueError(f"{word} is ambiguous here. Give the flag's long name.")
    try:
        flags, others = parser.parse_known_args(list(map(respelled, words)))
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if flags.model is not None:
        raise ValueError("--model is the harness's back end, which is ours here. Leave it out.")
    if not flags.tasks and not flags.config:
        raise ValueError("Name the tasks, as in --tasks arc_easy. `lm-eval ls tasks` lists them.")
    return flags, others


def run(flags: argparse.Namespace, model_args: dict[str, Any]) -> None:
    # Our `model_args` would replace those of a config file, so the two are merged here.
    in_file = flags.config and EvaluatorConfig.load_yaml_config(flags.config).get("model_args")
    given = simple_parse_args_string(in_file) if isinstance(in_file, str) else in_file or {}
    given |= flags.model_args or {}
    if "base_url" in given:  # The harness prints and saves these arguments.
        given["base_url"] = withhold_login(given["base_url"])
    for name in given.keys() & model_args.keys():
        if given[name] != model_args[name]:
            raise ValueError(f"{name} is both {given[name]} and {model_args[name]}. Give it once.")
    flags.model, flags.model_args = NAME, model_args | given
    setup_logging()
    flags.func(flags)
