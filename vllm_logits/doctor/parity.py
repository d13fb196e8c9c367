"""Compares the rows of one short request with transformers, or with a server's own logprobs."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm_logits.client import Client, ServerError, discovery
from vllm_logits.doctor import Finding
from vllm_logits.logits import Logits, dtype_name
from vllm_logits.outputs import from_output

TEXT = "A kettle left on a low flame will sing long before it boils, and"
OPTIONS, _TOKENS = {"prompt": {"top_k": 8}, "output": {"top_k": 8}}, 4
SAMPLING: dict[str, Any] = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}


def against_transformers(output: Any, model: str, **options: Any) -> Finding:
    """Compares an output of vLLM or our client with transformers on the CPU, in the same dtype."""
    from transformers import AutoModelForCausalLM

    parts = from_output(output, "prompt")[:-1], from_output(output, "output")
    rows = Logits.concat(parts).arrays()
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=rows["top_logits"].dtype, **options)
    if getattr(peer.config.get_text_config(), "attn_logit_softcapping", None):
        peer.set_attn_implementation("eager")  # Other attention back ends omit the soft cap.
    ids = torch.tensor([*output.prompt_token_ids, *output.outputs[0].token_ids])
    with torch.no_grad():
        want = peer(ids[None, :-1]).logits[0].float()
    pairs = (
        (rows["top_logits"], want.gather(1, rows["top_ids"].long())),
        (rows["top_logits"], want.topk(rows["top_ids"].shape[1]).values),
        (rows["target_logits"], want.gather(1, ids[1:, None])[:, 0]),
        (rows["logsumexp"], want.logsumexp(1)),
    )
    error = torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max()
    return _parity_finding("transformers", float(error), rows["top_logits"])


def of_server(url: str, api_key: str | None, model: str | None) -> Iterator[Finding]:
    try:
        where = discovery.client_options(url, api_key, model)
        with Client(url, api_key, max_retries=0, timeout=120, **where) as client:
            [reply] = client.generate([TEXT], OPTIONS, logprobs=0, **SAMPLING)
            chunks = list(client.stream(TEXT, OPTIONS, **SAMPLING))
    except (ServerError, ValueError) as error:
        yield Finding("server", str(error), False)
        return
    yield Finding("server", f"{reply.response['model']} returns logits")
    streamed = sum(len(choice.logits or ()) for chunk in chunks for choice in chunk.outputs)
    yield Finding("stream", f"{streamed} rows for {_TOKENS} tokens", streamed == _TOKENS)

    rows = reply.outputs[0].logits.arrays() if reply.outputs[0].logits else {}
    stock = torch.tensor(reply.response["choices"][0]["logprobs"]["token_logprobs"])
    # With logprobs_mode="raw_logits", vLLM's "logprobs" are logits.
    forms = (rows["target_logits"] - rows["logsumexp"], rows["target_logits"])
    error_size = min(float((form - stock).abs().max()) for form in forms)
    yield _parity_finding("its logprobs", error_size, rows["top_logits"])
    if model is not None:
        yield against_transformers(reply, model)


def _parity_finding(peer: str, error: float, logits: torch.Tensor) -> Finding:
    """Compares an error with its limit. 16-bit results differ by several ULPs between kernels."""
    limit = (1e-3 if logits.dtype == torch.float32 else 5e-2) * float(logits.abs().max())
    dtype = dtype_name(logits.dtype)
    detail = f"within {error:.1e} of {peer}, in {dtype}; the limit is {limit:.1e}"
    if not error <= limit and logits.dtype == torch.float32:
        detail += ". A server on a GPU needs TRITON_F32_DEFAULT=ieee to be this close"
    return Finding("parity", detail, error <= limit)
