"""Stand-ins for the two ways in which vLLM cuts a row to its top k on a GPU.

They treat logits that tie with the kth differently.
"""

import torch
from vllm.v1.worker.gpu.sample import sampler as module


def keeping_ties(logits, k):
    """Keeps every logit that ties with the kth, as FlashInfer's fused sampler does."""
    cut = logits.sort(1, descending=True).values.gather(1, k.long()[:, None] - 1)
    return logits.masked_fill(logits < cut, -torch.inf)


def dropping_ties(logits, k):
    """Keeps exactly k logits, as vLLM's Triton kernel does."""
    ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(1)
    return logits.masked_fill(ranks >= k[:, None], -torch.inf)


class Draws:
    """Turns the fused sampler on, and records which tokens each step could have drawn.

    On a GPU, vLLM's real kernels run in place of the two stand-ins.
    """

    def __init__(self, sampler):
        self.steps, generator = [], torch.Generator().manual_seed(0)
        real_fused, real_cut, gumbel = (
            module.flashinfer_sample,
            module.apply_top_k_top_p,
            module.gumbel_sample,
        )

        def fused(logits, k, p):
            cut = keeping_ties(logits, k)
            self.steps.append((True, cut.isfinite().tolist()))
            if logits.is_cuda and is_available:
                return real_fused(logits, k, p)
            return torch.multinomial(cut.softmax(1).cpu(), 1, generator=generator)[:, 0].to(k)

        def cut(logits, k, p, **hints):
            return real_cut(logits, k, p, **hints) if logits.is_cuda else dropping_ties(logits, k)

        def unfused(logits, *args, **kwargs):
            self.steps.append((False, logits.isfinite().tolist()))
            return gumbel(logits, *args, **kwargs)

        is_available, sampler.use_flashinfer = sampler.use_flashinfer, True
        module.flashinfer_sample, module.apply_top_k_top_p = fused, cut
        module.gumbel_sample = unfused
