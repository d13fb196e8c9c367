"""Views of given logits, by the chunk loop that the engine runs."""

import torch

from vllm_logits import Logits
from vllm_logits.head import rebuild
from vllm_logits.request.columns import Column, HeadShape


def view_of(logits, target_ids, view, start=0):
    states = Logits(start=start, vocab_size=logits.shape[1], hidden=logits, target_ids=target_ids)
    states.residuals, states.layers = torch.stack([logits, -logits], 1), [0, 1]
    shape = HeadShape(Column.of(logits), Column.of(logits))
    rows = rebuild.apply(view, states, torch.clone, shape, logits.device, None)
    return rows.to(logits.device)
