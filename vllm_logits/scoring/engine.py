"""Scores on an engine in this program."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from vllm_logits.checks import OptionError, refuse
from vllm_logits.logits import Logits
from vllm_logits.outputs import from_output
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.request import cost
from vllm_logits.request.arrays import MAX_NEXT_IDS
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.options import View
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Part, Spec, ViewSpec, check_id, no_room
from vllm_logits.scoring import inputs, running
from vllm_logits.scoring.inputs import Item, Prompts, Views, Windows
from vllm_logits.scoring.plan import Plan, longest_prefill, wanted_positions
from vllm_logits.tokens import Encoder, Tokens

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
    """Each prompt's rows, in order.

    Args:
        llm: A `vllm.LLM`.
        prompts: One prompt or several. Each is a text, token ids or a list of messages.
        completions: A text, token ids or a list of messages for each prompt. There is then one row
            for each of its tokens, and `rows.target_logprobs.sum()` is its log-likelihood. After
            messages, a text is the assistant's reply, with no end of turn.
        views: A mapping of options for each prompt, laid over `view`.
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
    windows = inputs.read_windows(window, stride)
    options = inputs.read_options(tools, template_kwargs, assistant_only, allow_dropped)
    items = inputs.read_items(prompts, completions, views, view, options)
    return score_items(llm, items, windows, lora)


def score_items(
    llm: "LLM",
    items: list[Item],
    windows: Windows | None = None,
    lora: "LoRARequest | None" = None,
    progress: bool = True,
) -> list[Logits]:
    plan, settings = Plan(), Settings.of(llm.llm_engine.vllm_config)
    encode, vocab_size = encoder_of(llm), llm.model_config.get_vocab_size()
    encoded = []
    for index, (given, view) in enumerate(items):
        with inputs.noting_index(index):
            tokens = encode(given)
            name = "The prompt" if given.completion is None else "The pair"
            check_id(name, int(tokens.ids.max()), vocab_size)
            encoded.append((tokens, view))
    _check(encoded, windows, llm.llm_engine.vllm_config)
    for index, (tokens, view) in enumerate(encoded):
        plan.add(index, tokens, view, windows)
    requests = plan.finish(int(min(MAX_NEXT_IDS, settings.ids_per_row)))

    outputs = running.run_in_order(llm, map(running.request_of, requests), lora)
    hidden = not progress or len(requests) < inputs.MIN_PROMPTS_FOR_BAR
    with contextlib.closing(outputs):
        for request, output in zip(tqdm(requests, disable=hidden), outputs, strict=True):
            with inputs.noting_index(request.indexes[0]):
                if isinstance(output, Exception):
                    raise output
                plan.receive(request, from_output(output, "prompt"))
    return [plan.completed[index] for index in range(len(items))]


def encoder_of(llm: Any) -> Encoder:
    """The encoder stays with the engine, and so keeps what it has learnt of the chat template."""
    template, encoder = vars(llm).get("_logits_encoder", (None, None))
    if encoder is None or template != llm.chat_template:
        encoder = chat_renderer.encoder_of(llm.renderer, llm.chat_template)
        llm._logits_encoder = llm.chat_template, encoder
    return encoder


def _check(prompts: list[tuple[Tokens, View]], windows: Windows | None, config: Any) -> None:
    """Refuses what admission would, before any request runs.

    A prompt is counted whole, since a long one may have too many windows to go through quickly.
    """
    model, settings, asked = config.model_config, Settings.of(config), []
    max_model_len, vocab_size = model.max_model_len, model.get_vocab_size()
    hidden = Column(model.dtype, (model.get_hidden_size(),))
    head = HeadShape(hidden, Column(model.head_dtype, (vocab_size,)))
    for index, (tokens, view) in enumerate(prompts):
        with inputs.noting_index(index):
            settings.check_view(view)
            positions = wanted_positions(tokens, view, windows)
            if longest_prefill(tokens, positions, windows) >= max_model_len:
                raise OptionError("The prompt", no_room(max_model_len))
            part = Part("prompt", "prompt", ViewSpec.of(view, positions, vocab_size), head)
        asked.append((Spec({"prompt": part}, len(tokens.ids), "python", None), 1))
    cost.check_host_memory(cost.costs(asked), config.scheduler_config.max_num_batched_tokens)
