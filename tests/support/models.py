"""Tiny random models, with a byte-level tokenizer of their own."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
SPECIAL = ["<eos>", "<user>", "<assistant>", "<image>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# This size is not a multiple of 64, so vLLM pads the LM head.
VOCAB = 256 + len(SPECIAL) + len(MARKERS)
EOS = 256

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # These weights are large enough for attention and logits to be far from uniform.
    "initializer_range": 0.15,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
PHI = {"num_key_value_heads": 4, "n_inner": COMMON["intermediate_size"]}  # vLLM 0.31 reads n_inner.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "wide": ("llama", {"vocab_size": 50_000, "max_position_embeddings": 4200}),
    "granite": (
        "granite",
        {
            "logits_scaling": 8.0,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.5,
        },
    ),
    "cohere": ("cohere", {"logit_scale": 0.0625}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "final_logit_softcapping": 2.0,
            "attn_logit_softcapping": 3.0,
            "sliding_window": 24,
        },
    ),
    "phi": ("phi", PHI),  # Its LM head has a bias.
    "unpadded": ("phi", PHI | {"vocab_size": 640}),
    "falcon": ("falcon", {"alibi": True, "multi_query": False, "num_key_value_heads": 4}),
    # This is saved as MiMoForCausalLM, whose final norm vLLM applies inside `compute_logits`.
    "mimo": ("qwen2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 24},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 32,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "mistral": ("mistral", {}),
    "olmo": ("olmo", {}),  # Its norms have no weights.
    "gpt2": ("gpt2", {}),
    "jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
}


class TinyModels(dict):
    """Maps a name to a model's folder, which is written on first use.

    A name such as "deep_llama" gives that family with more blocks, and with a final norm whose
    weights are not all 1, which would hide a lens that ignores them.
    """

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        family, options = FAMILIES[name.removeprefix("deep_")]
        if is_deep := name.startswith("deep_"):
            options = options | {"num_hidden_layers": 12, "initializer_range": 0.06}
            if "layer_types" in options:  # transformers is slow at linear attention.
                options |= {"num_hidden_layers": 4, "layer_types": options["layer_types"] * 2}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **COMMON | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, weight in model.named_parameters():
            if key.endswith("bias"):
                torch.nn.init.normal_(weight, std=0.5)
        for key, weight in model.base_model.named_parameters():
            if is_deep and key in ("norm.weight", "final_layernorm.weight", "ln_f.weight"):
                weight.data += 0.3 * torch.randn_like(weight)
        self[name] = folder = str(self.root / name)
        model.save_pretrained(folder)
        if name == "mimo":
            config.architectures = ["MiMoForCausalLM"]
            config.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        return folder


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(MARKERS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        chat_template="{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
    )


def tokens(count, seed=0):
    """Returns the token ids of `count` random printable characters."""
    generator = torch.Generator().manual_seed(1000 * seed + count)
    return torch.randint(94, (count,), generator=generator).tolist()
