"""The `"logits"` field of an HTTP request: the ask of offline, and a view for each prompt."""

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
        wants_text: False if the request has `"detokenize": false`, which the token route has in
            its sampling params, and which we also honour on the other two.
    """

    shared: LogitsParams
    views: list[Any] | None
    wants_text: bool

    @classmethod
    def read(cls, given: Any, request: Any, hides_reasoning: bool) -> "Ask":
        """`given` is None where the server's default asks in the request's place."""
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
        return cls(legacy.for_http(ask, request), views, _wants_text(request))

    def of_prompt(self, index: int) -> LogitsParams:
        """A prompt past the end of `views` gets the shared ask, until `check_count` refuses."""
        if self.views is None or index >= len(self.views) or self.views[index] in (None, {}):
            return self.shared
        shared = given_options(self.shared.prompt or View())
        view = lay_over(shared, self.views[index], f"logits.views[{index}]")
        return dataclasses.replace(self.shared, prompt=view)

    def check_count(self, num_prompts: int) -> None:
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
