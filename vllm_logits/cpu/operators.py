"""Declares operators that vLLM looks up in its compiled CPU library, which the wheel lacks."""

import functools

import torch

# Activation layers look these up when they are built, and then run their plain torch form.
# They get no implementation, so a call would raise rather than compute something wrong.
_NEVER_CALLED = (
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "silu_and_mul",
)


@functools.cache  # The cache also holds the library, without which torch drops the operators.
def declare() -> torch.library.Library:
    library = torch.library.Library("_C", "FRAGMENT")
    for name in _NEVER_CALLED:
        if not hasattr(torch.ops._C, name):
            library.define(f"{name}(Tensor! out, Tensor input) -> ()")
    # vLLM calls this to bind memory to a NUMA node, which the fallback leaves to the system.
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library
