"""The `Backend` for a `vllm.LLM` in this program, and the public `score`, which uses it."""

import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_logits.checks import OptionError, refuse
from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.outputs import from_output
from vllm_logits.plugin import offered_layers
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.protocol.worker_rpc import WEIGHTS_METHOD, weights_identity
from vllm_logits.request import cost
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.options import LogitsParams, View, with_layers_of
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Part, Spec, ViewSpec, check_id, too_long_message
from vllm_logits.scoring import arguments, identity
from vllm_logits.scoring.arguments import Prompts, Views, Windows, noting_index
from vllm_logits.scoring.backend import Answer, Backend, Generation, Refusal
from vllm_logits.scoring.engine_loop import Request, run_in_order
from vllm_logits.scoring.plan import Prefill, longest_prefill, wanted_positions
from vllm_logits.scoring.scorer import score_all
from vllm_logits.tokens import Encoder, Input, Tokens

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.lora.request import LoRARequest

# vLLM must generate one token even if only the prompt's rows are wanted.
_ONE_TOKEN = {"max_tokens": 1, "temperature": 0, "detokenize": False}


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


class EngineBackend(Backend):
    """Runs requests on `llm`, with the adapter of the `LoRARequest` `lora` if one is given."""

    def __init__(self, llm: Any, lora: Any = None) -> None:
        self.llm, self._lora = llm, lora
        self.max_model_len = llm.model_config.max_model_len
        self.vocab_size = llm.model_config.get_vocab_size()

    @property
    def encoder(self) -> Encoder:
        """The encoder is cached on the `LLM`, so that it analyses the chat template only once."""
        llm = self.llm
        template, encoder = vars(llm).get("_logits_encoder", (None, None))
        if encoder is None or template != llm.chat_template:
            encoder = chat_renderer.encoder_of(llm.renderer, llm.chat_template)
            llm._logits_encoder = llm.chat_template, encoder
        return encoder

    def tokenize(self, inputs: Sequence[Input]) -> list[Tokens]:
        return list(map(self.encoder, inputs))

    def prefill(self, requests: Iterable[Prefill]) -> Generator[Logits | Refusal]:
        def for_engine(request: Prefill) -> Request:
            options = {"extra_args": {"logits": LogitsParams(prompt=request.view)}}
            return np.asarray(request.prompt).tolist(), _ONE_TOKEN | options

        read = functools.partial(from_output, part="prompt")
        return run_in_order(self.llm, map(for_engine, requests), read, self._lora)

    def generate(self, requests: Iterable[Generation]) -> Generator[Answer | Refusal]:
        defaults = self.llm.model_config.get_diff_sampling_param()

        def for_engine(request: Generation) -> Request:
            # Only stop strings need the text of the answer.
            options = defaults | request.sampling | {"detokenize": "stop" in request.sampling}
            if request.view is not None:
                options["extra_args"] = {"logits": LogitsParams(output=request.view)}
            return request.token_ids, options

        return run_in_order(self.llm, map(for_engine, requests), lambda x: x.outputs[0], self._lora)

    def head(self) -> Head:
        return Head.from_llm(self.llm)

    def observe(self) -> identity.Observed:
        # Expert load balancing moves weights between ranks, which would change their checksum.
        moves = self.llm.llm_engine.vllm_config.parallel_config.enable_eplb
        weights = weights_identity([] if moves else self.llm.collective_rpc(WEIGHTS_METHOD))
        return identity.observed(self.prefill(identity.probes(self.max_model_len)), weights)

    def check_prompts(self, prompts: list[tuple[Tokens, View]], windows: Windows | None) -> None:
        """Makes the checks of admission, and checks that memory can hold all the results.

        Each prompt is checked as a whole, since going through a long one's windows would be slow.
        """
        config, specs = self.llm.llm_engine.vllm_config, []
        model, settings = config.model_config, Settings.of(config)
        layers = offered_layers.of(config)
        head = HeadShape.of(model.get_hidden_size(), self.vocab_size, model.dtype, model.head_dtype)
        for index, (tokens, view) in enumerate(prompts):
            with noting_index(index):
                name = "The prompt" if tokens.is_target is None else "The pair"
                check_id(name, int(tokens.ids.max()), self.vocab_size)
                settings.check_view(view)
                view = with_layers_of(view, layers)
                positions = wanted_positions(tokens, view, windows)
                if longest_prefill(tokens, positions, windows) >= self.max_model_len:
                    raise OptionError("The prompt", too_long_message(self.max_model_len))
                part = Part("prompt", "prompt", ViewSpec.of(view, positions, self.vocab_size), head)
            specs.append((Spec({"prompt": part}, len(tokens.ids), "python", None), 1))
        cost.check_host_memory(cost.costs(specs), config.scheduler_config.max_num_batched_tokens)
