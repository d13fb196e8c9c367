"""Where a completion begins, under tokenizers that merge across the boundary."""

import pytest
import transformers
from support.models import DISTILGPT2, SMOLLM
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

from vllm_logits.scoring.inputs import Chat
from vllm_logits.scoring.tokens import PairEncoder

CONTEXTS = ["The capital is", "Answer: ", "Q\n\n", "walk", "a  ", "日本", "ok 😀", "x<|endoftext|>"]
COMPLETIONS = [" Paris", "Paris", "ing fast", "\nYes", "語", "😀 a", "  b"]


def sentencepiece(template):
    """It puts a space before a text, as Llama 2's does."""
    vocabulary = ["<s>", "</s>", "▁", "\n", "a", "b", "▁a", "▁b", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    core = Tokenizer(BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(vocabulary[:2])
    core.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def split(tokenizer, prompt, completion, rendered=None):
    encoder = PairEncoder(lambda: tokenizer)
    encoder.rendered[Chat(b"[]")] = rendered
    ids, start = encoder.encode(prompt, completion)
    spelled = tokenizer.convert_ids_to_tokens(ids.tolist())
    return spelled[:start], spelled[start:]


@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
def test_the_completion_begins_with_the_first_token_that_holds_any_of_it(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for context in CONTEXTS:
        for completion in COMPLETIONS:
            joined = tokenizer.tokenize(context + completion)  # a character for each byte
            ends = [len("".join(joined[: i + 1])) for i in range(len(joined))]
            if start := sum(end <= len(context.encode()) for end in ends):
                assert split(tokenizer, context, completion) == (joined[:start], joined[start:])
            else:
                with pytest.raises(ValueError, match="begins in the first token"):
                    split(tokenizer, context, completion)


def test_the_search_for_the_boundary_ends_within_a_character():
    tokenizer, calls = transformers.AutoTokenizer.from_pretrained(DISTILGPT2), []
    decode = tokenizer.decode
    tokenizer.decode = lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs)
    assert split(tokenizer, "Bytes: ", "\ufffd" * 2000)[0] == ["Bytes", ":"]
    assert len(calls) < 10


def test_a_reply_after_messages_is_refused_on_gpt_oss():
    with pytest.raises(ValueError, match="begin by naming a channel"):
        PairEncoder(None, "gpt_oss").encode(Chat(b"[]"), "Yes")


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_no_special_token_or_space_gets_into_a_completion(template):
    tokenizer, chat = sentencepiece(template), Chat(b"[]")
    assert split(tokenizer, "a", " b") == (["<s>", "▁a"], ["▁b"])
    assert split(tokenizer, "a ", "b") == (["<s>", "▁a"], ["▁b"])
    assert split(tokenizer, "aa", "b") == (["<s>", "▁a"], ["ab"])
    assert split(tokenizer, "", "b") == (["<s>"], ["▁b"])
    assert split(tokenizer, "a", [5]) == (["<s>", "▁a"], ["b"])
    assert split(tokenizer, [0, 6], "b") == (["<s>", "▁a"], ["b"])
    assert split(tokenizer, [0, 6], " b") == (["<s>", "▁a"], ["▁b"])
    assert split(tokenizer, chat, "b", rendered=[0, 4, 3]) == (["<s>", "a", "\n"], ["b"])
    assert split(tokenizer, chat, "b", rendered=[0, 4, 2]) == (["<s>", "a"], ["▁b"])
