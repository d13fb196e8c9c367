"""Folders of models without weights, for real chat templates and real vocabularies.

The templates are those that TRL ships, and the vocabularies those in mistral_common and
openai_harmony. They are read from the installed packages.
"""

import base64
import contextlib
import copy
import functools
import gc
import importlib.util
import re
import shutil
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from support.docs import ROOT
from support.models import COMMON
from vllm_logits.cli import engine
from vllm_logits.plugin.frontend import chat_renderer

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MISTRAL = Path(importlib.util.find_spec("mistral_common").origin).parent / "data"
_SPECIAL = re.compile(
    r"<\|[\w▁ ]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"  # noqa: RUF001
    r"|<(?:start|end)_of_\w+>"
)
_ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def trl_template(name):
    return (TRL / f"{name}.jinja").read_text()


@functools.cache
def _byte_level():
    """A small BPE whose tokens span words' spaces and runs of line breaks, as real ones do."""
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(
                Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s"),
                "isolated",
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [(ROOT / "examples/passages.txt").read_text(), "Yes.\n\nNo:\n Yes\n\n None " * 50]
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    return core.to_str()


def byte_level(template=None, around="$A"):
    """It has a special token for each that the template spells. `around` is for a plain text."""
    core = Tokenizer.from_str(_byte_level())
    core.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(template or "")))])
    core.add_tokens(_ORDINARY)
    ends = [(name, core.token_to_id(name)) for name in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(around, special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def sentencepiece(folder, template=None, **options):
    """Mistral 7B's vocabulary, as transformers converts it."""
    folder.mkdir(exist_ok=True)
    shutil.copy(MISTRAL / "tokenizer.model.v1", folder / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, **options)
    (folder / "tokenizer.model").unlink()
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def harmony_encoding():
    from openai_harmony import load_harmony_encoding

    return load_harmony_encoding("HarmonyGptOss")


@contextlib.contextmanager
def _loading_quickly():
    """Spares a large vocabulary its deep copies and garbage collections, which take seconds each.

    transformers and vLLM then share one Rust tokenizer, so only one thread at a time may use it.
    """
    gc.disable()
    try:
        with mock.patch.dict(copy._deepcopy_dispatch, {Tokenizer: lambda core, memo: core}):
            yield
    finally:
        gc.enable()


@_loading_quickly()
def harmony(folder):
    """gpt-oss's vocabulary, as transformers converts it."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding, first_special = harmony_encoding(), 199_998
    pieces = (bytes(encoding._inner.decode_bytes([i])) for i in range(first_special))
    folder.mkdir(exist_ok=True)
    lines = (f"{base64.b64encode(piece).decode()} {i}\n" for i, piece in enumerate(pieces))
    (ranks := folder / "ranks").write_text("".join(lines))
    special = [encoding.decode([i]) for i in range(first_special, 200_019)]
    core = TikTokenConverter(str(ranks), extra_special_tokens=special).converted()
    ranks.unlink()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|return|>", chat_template=trl_template("gptoss")
    )


def save_model(folder, tokenizer, family="llama", stops=(), has_weights=False, **options):
    """`tokenizer` may also be the name of one of Mistral's own files."""
    folder.mkdir(exist_ok=True)
    if isinstance(tokenizer, str):
        name = "tekken.json" if "tekken" in tokenizer else f"tokenizer.{tokenizer.split('.', 1)[1]}"
        shutil.copy(MISTRAL / tokenizer, folder / name)
        size, eos = 131_072, 2
    else:
        tokenizer.save_pretrained(folder)
        size, eos = len(tokenizer), tokenizer.eos_token_id
    ends = {"vocab_size": size, "eos_token_id": eos, "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **COMMON | ends | options)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    if has_weights:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if stops:
        ids = [eos, *tokenizer.convert_tokens_to_ids(list(stops))]
        transformers.GenerationConfig(eos_token_id=ids).save_pretrained(folder)
    return str(folder)


def encoder_of(model, **options):
    config = engine.engine_args(model, [], **options).create_model_config()
    with _loading_quickly() if config.get_vocab_size() > 100_000 else contextlib.nullcontext():
        return chat_renderer.encoder_of_model(config)
