"""Scores on an engine in this program."""

from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_logits.checks import OptionError, refuse
from vllm_logits.logits import Logits
from vllm_logits.outputs import from_output
from vllm_logits.request.arrays import MAX_NEXT_IDS
from vllm_logits.request.options import LogitsParams
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import ViewSpec, check_id, no_room, prompt_positions
from vllm_logits.scoring import inputs
from vllm_logits.scoring.inputs import Chat, Item, Prompts, Texts, Views, Windows
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.scoring.tokens import PairEncoder

if TYPE_CHECKING:
    from vllm import LLM


def score(
    llm: "LLM",
    prompts: Prompts,
    completions: Texts | None = None,
    *,
    views: Views | None = None,
    window: int | None = None,
    stride: int | None = None,
    **view: Any,
) -> list[Logits]:
    """Each prompt's rows, in order.

    Args:
        llm: A `vllm.LLM`.
        prompts: One prompt or several. Each is a text, token ids or a list of messages.
        completions: A text or token ids for each prompt; after messages, the assistant's reply.
            There is then one row for each of its tokens, and `rows.target_logprobs.sum()` is its
            log-likelihood. A token that spans the boundary is the completion's.
        views: A mapping of options for each prompt, laid over `view`.
        window: Scores a text of any length, in windows of this many tokens. Each position's row
            comes from the first window that holds it.
        stride: The step between windows; by default, half of `window`.
        **view: The options of `View`, such as `top_k=5`.

    Raises:
        ValueError: An argument or a prompt is refused, before any runs. A note names the prompt.
        RuntimeError: A request failed in the engine.
    """
    if not hasattr(llm, "llm_engine"):
        refuse("llm", "a vllm.LLM (for a server, use Client.score)", llm)
    windows = inputs.read_windows(window, stride)
    return score_items(llm, inputs.read_items(prompts, completions, views, view), windows)


def score_items(
    llm: "LLM", items: list[Item], windows: Windows | None = None, progress: bool = True
) -> list[Logits]:
    plan, settings = Plan(), Settings.of(llm.llm_engine.vllm_config)
    encoder = PairEncoder(llm.get_tokenizer, llm.model_config.hf_config.model_type)
    for index, (prompt, completion, own) in enumerate(items):
        with inputs.noting_index(index):
            if isinstance(prompt, Chat) and prompt not in encoder.rendered:
                encoder.rendered[prompt] = _render(llm, prompt)
            tokens = encoder.encode(prompt, completion)
            name = "The prompt" if completion is None else "The pair"
            check_id(name, int(tokens.ids.max()), llm.model_config.get_vocab_size())
            plan.add(index, tokens, own, windows)
    requests = plan.finish(int(min(MAX_NEXT_IDS, settings.ids_per_row)))
    for request in requests:
        with inputs.noting_index(request.indexes[0]):
            settings.check_view(request.view)
            _check(request, llm.model_config)
    for request, output in zip(requests, _run(llm, requests, progress), strict=True):
        with inputs.noting_index(request.indexes[0]):
            plan.receive(request, from_output(output, "prompt"))
    return [plan.completed[index] for index in range(len(items))]


def _render(llm: Any, chat: Chat) -> list[int]:
    """As `LLM.chat` does, but with no limit on the length, which windows may lift."""
    from vllm.renderers import ChatParams, TokenizeParams

    options = ChatParams(llm.chat_template, chat_template_kwargs={"add_generation_prompt": True})
    unlimited = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
    _, [rendered] = llm.renderer.render_chat([chat.messages()], options, unlimited)
    return list(rendered["prompt_token_ids"])


def _check(request: Prefill, model: Any) -> None:
    """Admission would refuse these too, but could not say for which prompt."""
    if len(request.prompt) >= model.max_model_len:
        raise OptionError("The prompt", no_room(model.max_model_len))
    positions = prompt_positions(request.view, len(request.prompt))
    ViewSpec.of(request.view, positions, model.get_vocab_size())


def _run(llm: Any, requests: list[Prefill], progress: bool) -> Any:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": np.asarray(each.prompt).tolist()} for each in requests]
    asks = ({"logits": LogitsParams(prompt=each.view)} for each in requests)
    params = [
        SamplingParams(max_tokens=1, temperature=0, detokenize=False, extra_args=ask)
        for ask in asks
    ]
    has_bar = progress and len(prompts) >= inputs.MIN_PROMPTS_FOR_BAR
    return llm.generate(prompts, params, use_tqdm=has_bar) if prompts else []
