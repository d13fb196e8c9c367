"""Builds a TransformerLens `RemoteBridge` on an engine or a server."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.remote_bridge import RemoteBridge
from transformer_lens.model_bridge.sources._bridge_builder import (
    build_bridge_config_from_hf,
    configure_tokenizer,
)
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformers import AutoConfig, AutoTokenizer

from vllm_logits.checks import refuse
from vllm_logits.client import Client, routes
from vllm_logits.client.blocking import wait
from vllm_logits.integrations.transformer_lens.driver import INSTEAD, Driver, Score, hook_points
from vllm_logits.plugin import offered_layers
from vllm_logits.scoring import engine_backend

if TYPE_CHECKING:
    from vllm import LLM


class Bridge(RemoteBridge):
    """A `RemoteBridge` that refuses what the parent would ignore, or would only warn of."""

    def forward(self, input: Any = None, *, return_type: Any = "logits", **options: Any) -> Any:
        if isinstance(input, str):
            input = self.to_tokens(input, options.pop("prepend_bos", None))
        options["return_logits"] = return_type is not None
        return super().forward(input, return_type=return_type, **options)

    __call__ = forward

    def run_with_cache(self, *args: Any, **options: Any) -> Any:
        output, cache = super().run_with_cache(*args, **options)
        if not len(cache):
            self._driver.refuse_hook_point("that names_filter accepts")
        return output, cache

    def _check_hook_fireable(self, *names: str) -> None:
        """Takes a hook point's name, and perhaps also the name for which that is an alias."""
        if not self.hook_dict.keys() & set(names):
            self._driver.refuse_hook_point(repr(names[0]))

    def _replay_captures(self, captured: Mapping[str, torch.Tensor]) -> None:
        """Calls the hooks. The forward pass is over, so a hook's changes could have no effect."""
        for name, states in captured.items():
            if not self._hook_registry[name](states.clone()).allclose(states, 0, 0, equal_nan=True):
                raise NotImplementedError(
                    f"A hook changed {name}, but vllm-logits cannot intervene. {INSTEAD}"
                )


def boot(llm_or_client: "LLM | Client", model_name: str | None = None) -> Bridge:
    """Returns a TransformerLens `RemoteBridge` with a hook point for each layer that is offered.

    Args:
        llm_or_client: A `vllm.LLM`, or a `Client` of a server, that has the setting `layers`.
        model_name: The name or the folder of the model's configuration and tokenizer. By default
            they come from where the engine has loaded its model.
    """
    score: Score
    source: dict[str, Any] = {}
    if isinstance(model := llm_or_client, Client):
        facts = wait(routes.describe(model.transport))
        [base, *_] = facts.get("models") or [facts]  # Dynamo describes only the one model.
        score, name, layers = model.score, base["root"], facts.get("layers", [])
    elif hasattr(model, "llm_engine"):
        config = model.llm_engine.vllm_config
        score, name = functools.partial(engine_backend.score, model), config.model_config.model
        layers, source = (
            offered_layers.of(config).layers,
            {"revision": config.model_config.revision},
        )
    else:
        refuse("llm_or_client", "a vllm.LLM or a vllm_logits.Client", model)
    # If the engine offers no layers, or withholds them from us, this raises with the way out.
    [trial] = score([0], layers=layers[:1] or [0])

    name, source = (model_name, {}) if model_name else (name, source)
    hf_config = AutoConfig.from_pretrained(name, **source)
    architecture = determine_architecture_from_hf_config(hf_config)
    adapter = ArchitectureAdapterFactory.select_architecture_adapter(
        build_bridge_config_from_hf(hf_config, architecture, name, trial.residuals.dtype)
    )
    adapter.supports_hf_output_attentions = False
    tokenizer = configure_tokenizer(AutoTokenizer.from_pretrained(name, **source), adapter.cfg)
    points = hook_points(layers, adapter.cfg.n_layers, hf_config.model_type)
    return Bridge(adapter, tokenizer, Driver(adapter.cfg, tokenizer, score, points))
