"""Gets the states of the model's layers, through the taps that vLLM has for EAGLE-3 drafters.

The taps are part of the compiled model and of its CUDA graphs, so they are set once, as it loads.
They follow from `additional_config`, which is part of the key of vLLM's compile cache.
"""

import functools
import traceback
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_logits.compute.layers import States
from vllm_logits.plugin import offered_layers
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.worker import norm_reader
from vllm_logits.plugin.worker.norm_reader import NormModule

_NO_LENS = (
    "this model's last layer does not give its real logits through an RMS norm or a layer norm"
)


class StepLayers(NamedTuple):
    """The layers of one step, and the norm that a lens must apply to them, if any.

    `states` is empty if the model has not given every layer for every token.
    """

    states: States
    norm: NormModule | None


class LayerTaps:
    """What an engine with the setting `layers` keeps on its model runner.

    Attributes:
        layers: The tapped layers, ascending. The last layer is always among them, for the check.
        is_checked: Whether a real forward pass has been compared with that layer.
        allows_lens: Whether that check has passed.
        norm: The final norm that it has found. Some models apply theirs in the LM head instead.
        outputs: The taps of the current step, while vLLM samples.
    """

    def __init__(self, layers: list[int]) -> None:
        self.layers, self.is_checked, self.allows_lens = layers, False, False
        self.norm: NormModule | None = None
        self.outputs: list[torch.Tensor] | None = None

    def fit(self, outputs: list[torch.Tensor] | None, hidden_states: torch.Tensor) -> bool:
        """Returns whether there is an output for each layer, with a whole state for each token."""
        return [each.shape for each in outputs or ()] == [hidden_states.shape] * len(self.layers)

    def of_step(self, hidden_states: torch.Tensor) -> StepLayers:
        if self.outputs is None or not self.fit(self.outputs, hidden_states):
            return StepLayers({}, self.norm)
        return StepLayers(dict(zip(self.layers, self.outputs, strict=True)), self.norm)


def taps_of(runner: Any) -> LayerTaps | None:
    return vars(runner).get("_logits_taps")


def load_model(load: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Sets the taps. vLLM compiles the model only at its first forward pass, which comes later."""
    offered_layers.check_engine(runner.vllm_config)
    result = load(runner, *args, **kwargs)
    if (offered := offered_layers.of(runner.vllm_config)).num_blocks is not None:
        taps = runner._logits_taps = LayerTaps(sorted({*offered.layers, offered.num_blocks}))
        try:
            runner.model.set_aux_hidden_state_layers(tuple(taps.layers))
        except AssertionError as error:  # A multimodal model may hold a decoder that has no taps.
            raise _no_taps(runner) from error
        runner.use_aux_hidden_state_outputs = True
        runner.execute_model = functools.partial(_checking, runner.execute_model, runner, taps)
    return result


def finish_checks(worker: Any) -> None:
    """Runs after vLLM's warm-up, and makes real forward passes if that has made none."""
    if (taps := taps_of(runner := worker.model_runner)) is None:
        return
    if not taps.is_checked:
        from vllm.v1.worker.gpu.warmup import warmup_kernels

        random_state = np.random.get_state()  # vLLM draws each request's seed from this.
        warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
        np.random.set_state(random_state)
    vars(runner).pop("execute_model", None)
    if not taps.allows_lens:
        logger.warning("A lens will be refused, and residuals cannot be checked: %s.", _NO_LENS)


def lens_problem(runner: Any) -> str | None:
    """Returns the reason to refuse a lens, or None."""
    return None if (taps := taps_of(runner)) is None or taps.allows_lens else _NO_LENS


def _no_taps(runner: Any) -> Exception:
    return offered_layers.no_taps(type(runner.model), runner.model_config)


def _checking(execute: Original, runner: Any, taps: LayerTaps, *args: Any, **kwargs: Any) -> Any:
    """Checks each forward pass of the engine's start. An exception here stops that start."""
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    try:
        result = execute(*args, **kwargs)
    except AssertionError as error:
        # Some models inherit the interface but tap no layer, which fails vLLM's own check here.
        if traceback.extract_tb(error.__traceback__)[-1].name == "execute_model":
            raise _no_taps(runner) from error
        raise
    if (step := runner.execute_model_state) is not None:
        if not taps.fit(step.aux_hidden_states, step.hidden_states):
            raise _no_taps(runner)
        # A dummy run may skip attention, and leave anything in the states.
        if not (taps.is_checked or kwargs.get("dummy_run")):
            count = step.input_batch.num_tokens
            last, hidden = step.aux_hidden_states[-1][:count], step.hidden_states[:count]
            with torch.inference_mode(), gpu_sync_allowed():
                taps.norm = norm_reader.find(runner.model, taps.layers[-1], last, hidden)
                taps.allows_lens = bool(taps.norm) or norm_reader.is_in_head(
                    runner.model.compute_logits, last, hidden
                )
            taps.is_checked = True
    return result
