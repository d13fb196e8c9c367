"""Checks an LM head that was read from an engine."""

import torch
from torch.nn.functional import cross_entropy

from support.engines import asking, generate
from support.oracle import TOLERANCE
from vllm_logits import Head


def check_rebuilt(llm, oracle, prompts):
    """Checks logits, probabilities and the loss, rebuilt from hidden states, against `oracle`."""
    head, ask = Head.from_llm(llm), {"prompt": {"hidden": True}, "output": {"hidden": True}}
    for output in generate(llm, prompts, asking(ask)):
        prompt, choice = output.prompt_token_ids, output.outputs[0]
        rebuilt = torch.cat([head(output.prompt_logits), head(choice.logits)[1:]])
        ids = torch.tensor([[*prompt, *choice.token_ids[:-1]]])
        with torch.no_grad():
            want = oracle.model(ids, labels=ids)
        slack = TOLERANCE * want.logits.abs().max().item()
        torch.testing.assert_close(rebuilt, want.logits[0], rtol=0, atol=slack)
        torch.testing.assert_close(
            rebuilt.softmax(1), want.logits[0].softmax(1), rtol=2 * slack, atol=0
        )
        loss = cross_entropy(rebuilt[:-1], ids[0, 1:])
        torch.testing.assert_close(loss, want.loss, rtol=0, atol=slack)
