"""The `"logits"` field of an HTTP request: the same options as offline, plus `views`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from vllm_logits.checks import OptionError, refuse
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.request.options import LogitsParams, View, given_options, lay_over, parse_params


@dataclass
class Ask:
    """What one request asks for.

    Attributes:
        views: Each prompt's own options, to lay over those of `shared.prompt`.
        wants_text: False if a completion or a chat has `"detokenize": false`.
        has_connector_params: Whether it carries the state of a KV or encoder cache connector.
    """

    shared: LogitsParams
    views: list[Any] | None
    wants_text: bool
    has_connector_params: bool
    hides_reasoning: bool

    @classmethod
    def read(cls, given: Any, request: Any, hides_reasoning: bool) -> "Ask":
        """`given` is None if the request has no field, and the 0.1 fork's default applies."""
        views = None
        if isinstance(given, dict) and "views" in given:
            given = dict(given)
            if (views := given.pop("views")) is not None:
                if not isinstance(views, list):
                    refuse(
                        "logits.views", "a list with a mapping of options for each prompt", views
                    )
                given["prompt"] = View() if given.get("prompt") is None else given["prompt"]
        ask = parse_params({} if given is None else given, legacy.is_default_for(request))
        if getattr(request, "use_beam_search", False):
            raise OptionError("logits", "is not available with beam search. Sample with n instead.")
        if request.stream and ask.encoding == "binary":
            raise OptionError(
                "logits.encoding", "cannot be binary in a stream. Use base64 or json."
            )
        for part in GENERATED:
            if getattr(ask, part) is not None and hides_reasoning:
                raise OptionError(
                    f"logits.{part}",
                    "would reveal the reasoning that include_reasoning=false hides. "
                    "Include the reasoning, or ask for prompt logits only.",
                )
        connects = any(getattr(request, f"{kind}_transfer_params", None) for kind in ("kv", "ec"))
        shared = legacy.for_http(ask, request)
        return cls(shared, views, _wants_text(request), connects, hides_reasoning)

    def of_prompt(self, index: int) -> LogitsParams:
        """A prompt past the end of `views` gets the shared ask. The request is refused later."""
        if self.views is None or index >= len(self.views) or self.views[index] in (None, {}):
            return self.shared
        shared = given_options(self.shared.prompt or View())
        view = lay_over(shared, self.views[index], f"logits.views[{index}]")
        return dataclasses.replace(self.shared, prompt=view)

    def check_num_prompts(self, num_prompts: int) -> None:
        if num_prompts > 1 and self.has_connector_params:
            raise OptionError(
                "logits",
                "cannot be had for a list of prompts with kv_transfer_params or "
                "ec_transfer_params, since vLLM gives each the first one's cache. Send one prompt "
                "in a request; in our client, set max_prompts_per_request=1.",
            )
        if self.views is not None and len(self.views) != num_prompts:
            raise OptionError(
                "logits.views",
                f"has {len(self.views):,} entries for {num_prompts:,} prompts. Give one for each; "
                "{} keeps the shared view.",
            )


def _wants_text(request: Any) -> bool:
    if (request.model_extra or {}).get("detokenize") is not False:
        return True
    if request.stop:
        raise OptionError("logits", "cannot have stop strings with detokenize false. Drop one.")
    return False
