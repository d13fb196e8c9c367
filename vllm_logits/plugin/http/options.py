"""Reads the `"logits"` field of an HTTP request: the same options as offline, plus `views`."""

import dataclasses
from typing import Any

from vllm_logits.checks import OptionError, refuse
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.request.options import LogitsParams, View, given_options, merge_view, parse_params


class HttpOptions:
    """The logits options of one request, and the other facts about it that affect them.

    `given` is the field's value, or None if only LOGITS_IN_PROMPT_LOGPROBS asks (see `legacy.py`).

    Attributes:
        hides_reasoning: Whether `include_reasoning` is false, so generated tokens must not show.
        lists_prompts: Whether the route takes a list of prompts, as only completions do. Then a
            prompt's rows go in its choices. On other routes they go at the top of the reply.
        score_only: Whether the caller set `max_tokens` to 0. That is changed to 1 in `request`.
        wants_text: False if a completion or a chat has `"detokenize": false`.
    """

    def __init__(self, given: Any, request: Any, hides_reasoning: bool) -> None:
        self.hides_reasoning, self.is_streamed = hides_reasoning, bool(request.stream)
        self.lists_prompts = "prompt" in vars(request)
        self.score_only = _allow_zero_tokens(request)
        given = dict(given) if isinstance(given, dict) else given
        self._views = given.pop("views", None) if isinstance(given, dict) else None
        if self._views is not None:
            if not isinstance(self._views, list):
                expected = "a list with a mapping of options for each prompt"
                refuse("logits.views", expected, self._views)
            given["prompt"] = View() if given.get("prompt") is None else given["prompt"]
        params = parse_params({} if given is None else given, legacy.is_default_for(request))
        self.encoding = params.encoding or "base64"
        self.generated_parts = [part for part in GENERATED if getattr(params, part) is not None]
        if getattr(request, "use_beam_search", False):
            raise OptionError("logits", "is not available with beam search. Sample with n instead.")
        if self.is_streamed and self.encoding == "binary":
            problem = "cannot be binary in a stream. Use base64 or json."
            raise OptionError("logits.encoding", problem)
        if self.generated_parts and hides_reasoning:
            raise OptionError(
                f"logits.{self.generated_parts[0]}",
                "would reveal the reasoning that include_reasoning=false hides. "
                "Include the reasoning, or ask for prompt logits only.",
            )
        self._shared = legacy.for_http(params, request)
        self._has_connector_params = any(
            getattr(request, f"{kind}_transfer_params", None) for kind in ("kv", "ec")
        )
        self.wants_text = (request.model_extra or {}).get("detokenize") is not False
        if not self.wants_text and request.stop:
            raise OptionError("logits", "cannot have stop strings with detokenize false. Drop one.")

    def of_prompt(self, index: int) -> LogitsParams:
        """Returns the shared options, overridden by this prompt's entry in `views` if it has one.
        If `views` is too short, `check_num_prompts` refuses the request later.
        """
        if self._views is None or index >= len(self._views) or self._views[index] in (None, {}):
            return self._shared
        shared = given_options(self._shared.prompt or View())
        view = merge_view(shared, self._views[index], f"logits.views[{index}]")
        return dataclasses.replace(self._shared, prompt=view)

    def check_num_prompts(self, num_prompts: int) -> None:
        if num_prompts > 1 and self._has_connector_params:
            raise OptionError(
                "logits",
                "cannot be had for a list of prompts with kv_transfer_params or "
                "ec_transfer_params, since vLLM gives each the first one's cache. Send one prompt "
                "in a request; in our client, set max_prompts_per_request=1.",
            )
        if self._views is not None and len(self._views) != num_prompts:
            raise OptionError(
                "logits.views",
                f"has {len(self._views):,} entries for {num_prompts:,} prompts. Give one for each; "
                "{} keeps the shared view.",
            )


def _allow_zero_tokens(request: Any) -> bool:
    """Changes a limit of 0 tokens to 1, the least that vLLM accepts. Returns whether it did."""
    fields = vars(request)
    name = "max_tokens" if fields.get("max_completion_tokens") is None else "max_completion_tokens"
    if is_zero := fields.get(name) == 0:
        setattr(request, name, 1)
    return is_zero
