"""The benchmarks' environment, models and prompts.

Import this before vLLM, which reads the environment variables that are set here. It also puts
tests/ on the import path, so that benchmarks can use the `support` package.
"""

import os
import sys
from pathlib import Path

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

import torch

if not torch.cuda.device_count():
    os.environ["LOGITS_DEVICE"] = "cpu"
TESTS = Path(__file__).parent.parent / "tests"
sys.path.insert(0, str(TESTS))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))


# These are Llama models with random weights. "wide" is nearly all LM head, so that the cost of
# computing logits is easy to see. "tiny" does almost no arithmetic, which leaves only overhead.
# "large" has 1.4 billion parameters, which is enough to keep a GPU busy.
SHAPES = {
    "large": {"vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 12},
    "wide": {"vocab_size": 151_936, "hidden_size": 256, "num_hidden_layers": 2},
    "tiny": {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 1},
}


def model_path(name: str, folder: str) -> str:
    """Builds the model `name` of `SHAPES` in `folder`. Any other name is returned unchanged."""
    if name not in SHAPES:
        return name
    import transformers
    from support.models import tokenizer

    torch.manual_seed(0)
    width = SHAPES[name]["hidden_size"]
    config = transformers.LlamaConfig(
        **SHAPES[name],
        intermediate_size=4 * width,
        num_attention_heads=max(1, width // 64),
        max_position_embeddings=8192,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def prompts(count: int, length: int, vocab_size: int = 30_000) -> list[list[int]]:
    """Returns `count` prompts of `length` random token ids, which are the same in every run."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(100, vocab_size, (count, length), generator=generator).tolist()
