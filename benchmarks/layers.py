"""Measures four layers at every position, against plain prefill and the other ways to get them.

The engines are in vLLM's default multi-process mode. Each way's states must match transformers'.
"""

import argparse
import contextlib
import tempfile
from functools import partial
from typing import Any

import workload  # isort: skip

import numpy as np
import torch
import transformers
from contestants import DEVICE, Contestant, Engine, Prompts, Run
from hosts import Host
from support.models import SMOLLM
from support.oracle import Oracle
from timing import machine

PROMPTS, MANY = workload.prompts(4, 256), workload.prompts(256, 256)
TOLERANCE = 0.05 if torch.cuda.device_count() else 1e-4  # On a GPU, the model runs in 16 bits.


class Ours(Engine):
    def excerpt(self, outputs: Any) -> Any:
        rows = outputs[0].prompt_logits
        return None if rows is None else rows.residuals.float().numpy()


class Unpinning:
    """A worker extension. Stock's connector asks for pinned memory, which needs a GPU."""

    def unpin(self) -> None:
        empty_like = torch.empty_like
        torch.empty_like = lambda *args, pin_memory=False, **kwargs: empty_like(*args, **kwargs)


class Extracting(Engine):
    """Stock vLLM's `extract_hidden_states`, which writes each request's states to a file."""

    def __init__(self, model: str, layers: list[int], folder: str) -> None:
        draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}}
        method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
        connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
        connector["kv_connector_extra_config"] = {"shared_storage_path": folder}
        options: dict[str, Any] = {"speculative_config": method | {"draft_model_config": draft}}
        options |= {"kv_transfer_config": connector, "worker_extension_cls": "layers.Unpinning"}
        super().__init__(model, options)
        if DEVICE == "cpu":
            self._llm.collective_rpc("unpin")

    def extract(self, prompts: Prompts) -> Run:
        from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

        def read(output: Any) -> torch.Tensor:
            file = output.kv_transfer_params["hidden_states_path"]
            states = example_hidden_states_connector.load_hidden_states(file)["hidden_states"]
            example_hidden_states_connector.cleanup_hidden_states(file)
            return states

        generate = self.generate(prompts, {})
        return lambda: list(map(read, generate()))

    def excerpt(self, states: Any) -> Any:
        return states[0].float().numpy()

    def settle(self) -> None:
        pass


class HiddenStates(Contestant):
    """transformers, with all the prompts in one batch, and without the LM head or a KV cache."""

    def __init__(self, model: str, layers: list[int]) -> None:
        dtype = "auto" if DEVICE == "cuda" else torch.float32
        self._model = transformers.AutoModel.from_pretrained(model, dtype=dtype).to(DEVICE)
        self._model.norm = torch.nn.Identity()  # Otherwise its last entry is after the norm.
        self._layers = layers

    def forward(self, prompts: Prompts) -> Run:
        @torch.inference_mode()
        def run() -> torch.Tensor:
            ids = torch.tensor(prompts, device=DEVICE)
            states = self._model(ids, output_hidden_states=True, use_cache=False).hidden_states
            return torch.stack([states[layer] for layer in self._layers], 2).cpu()

        return run

    def excerpt(self, states: Any) -> Any:
        return states[0].float().numpy()


def check(states: np.ndarray, want: np.ndarray) -> None:
    assert (abs(states - want) <= TOLERANCE * abs(want).max(2, keepdims=True)).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    every = Oracle(args.model).layers(PROMPTS[0])
    last = every.shape[1] - 1
    want = every[:, (layers := [2, last // 2, last - 3, last])].numpy()
    setting = {"additional_config": {"logits": {"layers": layers}}}
    asking = {"extra_args": {"logits": {"prompt": {"layers": layers}}}}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        plain, ours, stock, hf = (
            stack.enter_context(contextlib.closing(Host(contestant, env)))
            for contestant, env in (
                (partial(Ours, args.model, {}), {}),
                (partial(Ours, args.model, setting), {}),
                (
                    partial(Extracting, args.model, layers, folder),
                    {"VLLM_PLUGINS": "vllm_logits_cpu"},
                ),
                (partial(HiddenStates, args.model, layers), {}),
            )
        )
        cases: dict[str, tuple[Any, ...]] = {
            "plain prefill, on an engine without the setting": (plain, "generate", PROMPTS, {}),
            "not asking, on an engine with the setting": (ours, "generate", PROMPTS, {}),
            "four layers": (ours, "generate", PROMPTS, asking),
            "stock vLLM's extract_hidden_states": (stock, "extract", PROMPTS),
            "transformers' output_hidden_states": (hf, "forward", PROMPTS),
        }
        for host, *call in list(cases.values())[2:]:
            check(host.inspect(*call)[1], want)
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        for number in range(args.rounds + 1):
            for name, (host, *call) in list(cases.items())[:: (-1) ** number]:
                seconds[name].append(host.seconds(*call))
        print(
            f"{args.model}: {machine()}\n\n| case | seconds | speed over the first |\n|---|---|---|"
        )
        first = np.array(next(iter(seconds.values()))[1:])  # The first round is a warm-up.
        for name, own in seconds.items():
            low, median, high = np.percentile(first / own[1:], [25, 50, 75])
            print(f"| {name} | {np.median(own[1:]):.2f} | {median:.2f} ({low:.2f} to {high:.2f}) |")
        peak, result = ours.inspect("generate", MANY, asking)[0], len(MANY) * want.nbytes
        result //= 2 if DEVICE == "cuda" else 1
        print(f"\nPeak memory for a result of {result >> 20} MiB: {peak / result:.2f} of its size.")


if __name__ == "__main__":
    main()
