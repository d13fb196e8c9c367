"""The public function `score`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_logits.checks import refuse
from vllm_logits.logits import Logits
from vllm_logits.scoring import arguments
from vllm_logits.scoring.arguments import Prompts, Views
from vllm_logits.scoring.engine_backend import EngineBackend
from vllm_logits.scoring.scorer import score_all

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.lora.request import LoRARequest


def score(
    llm: "LLM",
    prompts: Prompts,
    completions: Prompts | None = None,
    *,
    views: Views | None = None,
    window: int | None = None,
    stride: int | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    assistant_only: bool = False,
    allow_dropped: bool = False,
    lora: "LoRARequest | None" = None,
    **view: Any,
) -> list[Logits]:
    """Returns the rows of each prompt, in order, from an engine in this program.

    Args:
        llm: A `vllm.LLM`.
        prompts: One prompt or several. Each is a text, token ids or a list of messages.
        completions: A text, token ids or a list of messages for each prompt. There is then one row
            for each of its tokens, and `rows.target_logprobs.sum()` is its log-likelihood. After
            messages, a text is the assistant's reply, with no end of turn.
        views: A mapping of options for each prompt, which override those of `view`.
        window: Scores a text of any length, in windows of this many tokens. Each position's row
            comes from the first window that holds it.
        stride: The step between windows; by default, half of `window`.
        tools: The tools that the chat template shows the model, as JSON schemas.
        template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        assistant_only: Keeps only the rows that predict the assistant's turns.
        allow_dropped: Accepts a chat of which the template leaves a part out.
        lora: The adapter to score with.
        **view: The options of `View`, such as `top_k=5`.

    Raises:
        ValueError: An argument or a prompt is refused, before any runs. A note names the prompt.
        RuntimeError: A request failed in the engine.
    """
    if not hasattr(llm, "llm_engine"):
        refuse("llm", "a vllm.LLM (for a server, use Client.score)", llm)
    if lora is not None and not hasattr(lora, "lora_int_id"):
        refuse("lora", 'a LoRARequest, such as LoRARequest("name", 1, "path/to/adapter")', lora)
    windows = arguments.read_windows(window, stride)
    options = arguments.read_options(tools, template_kwargs, assistant_only, allow_dropped)
    checked = arguments.read_prompts(prompts, completions, views, view, options)
    return score_all(EngineBackend(llm, lora), checked, windows, progress=True)
