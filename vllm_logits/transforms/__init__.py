"""Small torch functions for working with logits, on any device.

Each takes a `[..., V]` tensor or a `Logits`. From a top-k result, a function either gives the exact
answer, in `[R, K]` columns that match `top_ids`, or raises a ValueError that says what to ask for.
Sums are taken in float32, or in float64 for float64 input.
"""

from vllm_logits.transforms.calibration import (
    calibration_error,
    fit_temperature,
    perplexity,
    reliability,
)
from vllm_logits.transforms.distributions import (
    log_softmax,
    mask,
    min_p,
    missing_mass,
    softmax,
    temper_to_entropy,
    top_k,
    top_p,
)
from vllm_logits.transforms.divergences import distillation_loss, kl_divergence, kl_lower_bound
from vllm_logits.transforms.linear_loss import linear_distillation_loss
from vllm_logits.transforms.sparse import sparse_background, sparse_vector, sparse_vectors

__all__ = [
    "calibration_error",
    "distillation_loss",
    "fit_temperature",
    "kl_divergence",
    "kl_lower_bound",
    "linear_distillation_loss",
    "log_softmax",
    "mask",
    "min_p",
    "missing_mass",
    "perplexity",
    "reliability",
    "softmax",
    "sparse_background",
    "sparse_vector",
    "sparse_vectors",
    "temper_to_entropy",
    "top_k",
    "top_p",
]
