"""The ways of getting logits. Each method prepares its input, and returns the call to time.

An excerpt is the ids and logits that came back for the first prompt, to check against the oracle.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_logits import Client, Logits
from vllm_logits.compute.budget import MAX_CHUNK_ROWS
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels.native import multiply
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.seams import method_of

Prompts = list[list[int]]
Run = Callable[[], Any]
Excerpt = tuple[np.ndarray, np.ndarray] | None
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
ENGINE = {
    "enable_prefix_caching": False,  # It would skip the repeated prompts.
    "worker_extension_cls": "support.probes.Probes",
    "max_logprobs": -1,
    "max_model_len": 4100,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 64,
    "gpu_memory_utilization": 0.18,  # Five copies of the model share the GPU.
}


class Contestant:
    def settle(self) -> None:
        """Frees the buffers of the last call, before memory is measured."""

    def close(self) -> None:
        pass


class Engine(Contestant):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(model, **ENGINE | options)
        self._config = self._llm.llm_engine.model_config
        self._bare: list[torch.Tensor] = []

    def generate(self, prompts: Prompts, options: dict[str, Any]) -> Run:
        from vllm import SamplingParams

        options = {"max_tokens": 1, "temperature": 0, "ignore_eos": True} | options
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        params = SamplingParams(detokenize=False, **options)
        return partial(self._llm.generate, inputs, params, use_tqdm=False)

    def unwrapped(self, prompts: Prompts, options: dict[str, Any]) -> Run:
        """Generates with vLLM's original methods in place of our wrappers.

        It uses the same process, since two processes differ in speed by more than the plugin costs.
        """
        wrapped = {
            (owner, name): getattr(owner, name)
            for seam in versions.seams()
            if (owner := getattr(sys.modules.get(seam.module), seam.cls, None))
            for name in map(method_of, seam.wraps)
        }
        originals = {
            place: inspect.unwrap(method, stop=_is_vllms) for place, method in wrapped.items()
        }
        generate = self.generate(prompts, options)

        def run() -> None:
            for (owner, name), method in originals.items():
                setattr(owner, name, method)
            generate()
            for (owner, name), method in wrapped.items():
                setattr(owner, name, method)

        return run

    def every_id(self, prompts: Prompts) -> Run:
        """Asks stock vLLM for the prompt logprob of every token id."""
        ids = np.arange(self._config.get_vocab_size(), dtype=np.int32)
        tiled = np.tile(ids, (len(prompts[0]) - 1, 1))
        return self.generate(prompts, {"prompt_logprob_token_ids": tiled})

    def floor(self, prompts: Prompts) -> Run:
        """Runs the least work needed: a prefill, and the LM head's matmul into a reused buffer."""
        vocab, width = self._config.get_vocab_size(), self._config.get_hidden_size()
        rows = MAX_CHUNK_ROWS
        if not self._bare:
            dtype = self._config.dtype
            self._bare = [torch.randn(n, width, dtype=dtype, device=DEVICE) for n in (rows, vocab)]
            self._bare.append(
                Workspace().empty("floor", (rows, vocab), dtype, torch.device(DEVICE))
            )
        (hidden, weight, out), prefill = self._bare, self.generate(prompts, {})

        def run() -> None:
            prefill()
            for left in range(sum(map(len, prompts)), 0, -rows):
                multiply(hidden[:left], weight, None, out[:left])
            out[0, 0].item()

        return run

    def excerpt(self, outputs: Any) -> Excerpt:
        first = outputs and outputs[0]
        if (rows := getattr(first, "prompt_logits", None)) is not None:
            return _of_rows(rows)
        if (dense := getattr(first, "prompt_token_id_logprobs", None)) is not None:
            return _of_dense(torch.tensor(dense))
        if (flat := getattr(first, "prompt_logprobs", None)) is not None:
            if self._config.logprobs_mode != "raw_logits":
                return None
            shape = (len(flat) - 1, -1)
            return np.reshape(flat.token_ids, shape), np.reshape(flat.logprobs, shape)
        return None

    def settle(self) -> None:
        self._llm.collective_rpc("drop_scratch")

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class Server(Contestant):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        from support.servers import serve

        self._stack = contextlib.ExitStack()
        options = {"dtype": "auto"} | ENGINE | options
        self._server = self._stack.enter_context(serve(model, **options))
        self._client = self._stack.enter_context(Client(self._server.url))

    def ours(self, prompts: Prompts, top_k: int) -> Run:
        return partial(self._client.score, prompts, top_k=top_k)

    def excerpt(self, results: list[Logits]) -> Excerpt:
        return _of_rows(results[0])

    def close(self) -> None:
        self._stack.close()


class Transformers(Contestant):
    def __init__(self, model: str) -> None:
        from transformers import AutoModelForCausalLM

        dtype = "auto" if DEVICE == "cuda" else torch.float32
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)

    def forward(self, prompts: Prompts) -> Run:
        ids = torch.tensor(prompts, device=DEVICE)
        return torch.inference_mode()(lambda: self._model(ids, use_cache=False).logits.cpu())

    def excerpt(self, logits: torch.Tensor) -> Excerpt:
        return _of_dense(logits[0])


def _is_vllms(method: Any) -> bool:
    return "vllm_logits" not in method.__code__.co_filename


def _of_rows(rows: Logits) -> Excerpt:
    if rows.dense is not None:
        return _of_dense(rows.dense)
    return None if rows.top_ids is None else (rows.top_ids.numpy(), rows.top_logits.float().numpy())


def _of_dense(logits: torch.Tensor) -> Excerpt:
    ids = np.arange(0, logits.shape[1], 97)
    return np.tile(ids, (len(logits), 1)), logits[:, ::97].float().numpy()
