"""Texts: BOS once, no EOS before a completion, and where a completion begins."""

import pytest
import transformers
from support import vocabularies as make
from support.models import DISTILGPT2, SMOLLM
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

from vllm_logits.tokens import Encoder, Input, Options
from vllm_logits.vocabulary import Vocabulary

CONTEXTS = ["The capital is", "Answer: ", "Q\n\n", "walk", "a  ", "日本", "ok 😀", "x<|endoftext|>"]
COMPLETIONS = [" Paris", "Paris", "ing fast", "\nYes", "語", "😀 a", "  b", "2"]


def small(template):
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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


def spelled(tokenizer, prompt, **options):
    tokens = Encoder(lambda: tokenizer)(Input(prompt, None, Options(**options)))
    return tokenizer.convert_ids_to_tokens(tokens.ids.tolist())


def split(tokenizer, prompt, completion, **options):
    tokens = Encoder(lambda: tokenizer)(Input(prompt, completion, Options(**options)))
    sides = tokens.ids[~tokens.is_target], tokens.ids[tokens.is_target]
    return tuple(tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in sides)


@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
def test_the_completion_begins_with_the_first_token_that_holds_any_of_it_or_its_spaces(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for context in CONTEXTS:
        for completion in COMPLETIONS:
            joined = tokenizer.tokenize(context + completion)  # a character for each byte
            ends = [len("".join(joined[: i + 1])) for i in range(len(joined))]
            if start := sum(end <= len(context.rstrip(" ").encode()) for end in ends):
                assert split(tokenizer, context, completion) == (joined[:start], joined[start:])
            else:
                with pytest.raises(ValueError, match="begins in the first token"):
                    split(tokenizer, context, completion)


def test_every_choice_pays_for_the_space_that_ends_the_prompt(sentencepiece):
    question = "How many moons has Venus? Answer: "
    (before, word), (again, digit) = (split(sentencepiece[0], question, x) for x in ("None", "2"))
    assert (before, word, digit) == (again, ["▁None"], ["▁", "2"])


def test_the_search_for_the_boundary_ends_within_a_character():
    tokenizer, calls = transformers.AutoTokenizer.from_pretrained(DISTILGPT2), []
    decode = tokenizer.decode
    tokenizer.decode = lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs)
    assert split(tokenizer, "Bytes: ?", "\ufffd" * 2000)[0][:2] == ["Bytes", ":"]
    assert len(calls) < 10


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_no_special_token_or_space_gets_into_a_completion(template):
    tokenizer = small(template)
    assert split(tokenizer, "a", " b") == (["<s>", "▁a"], ["▁b"])
    assert split(tokenizer, "a ", "b") == (["<s>", "▁a"], ["▁b"])
    assert split(tokenizer, "aa", "b") == (["<s>", "▁a"], ["ab"])
    assert split(tokenizer, "", "b") == (["<s>"], ["▁b"])
    assert split(tokenizer, "a", [5]) == (["<s>", "▁a"], ["b"])
    assert split(tokenizer, [0, 6], "b") == (["<s>", "▁a"], ["b"])
    assert split(tokenizer, [0, 6], " b") == (["<s>", "▁a"], ["▁b"])
    assert spelled(tokenizer, "a", generate=True) == ["<s>", "▁a"]
    assert spelled(tokenizer, "a") == template.replace("$A", "▁a").split()


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_bos_and_eos_come_once(template):
    tokenizer = small(template)
    assert spelled(tokenizer, "<s>a</s>") == ["<s>", "a", "</s>"]
    assert split(tokenizer, "<s>a", " b") == (["<s>", "a"], ["▁b"])
    assert split(tokenizer, "", "<s>a") == (["<s>"], ["a"])
    assert spelled(tokenizer, "a", special_tokens=False) == ["▁a"]
    assert spelled(tokenizer, "a", add_eos=True) == ["<s>", "▁a", "</s>"]
    for completion in (" b", " b</s>"):
        assert split(tokenizer, "a", completion, add_eos=True) == (["<s>", "▁a"], ["▁b", "</s>"])


def test_a_text_for_retrieval_begins_as_it_would_inside_a_document(sentencepiece):
    without_bos = make.byte_level()
    assert spelled(without_bos, "Yes", for_retrieval=True) == ["<s>", "ĠYes"]
    assert spelled(without_bos, " Yes", for_retrieval=True) == ["<s>", "ĠYes"]
    assert spelled(sentencepiece[0], "Yes", for_retrieval=True) == ["<s>", "▁Yes"]


def test_a_vocabulary_gives_back_the_bytes_of_any_text(sentencepiece, tmp_path):
    tekken = make.save_model(tmp_path, "tekken_240911.json", "mistral")
    others = transformers.AutoTokenizer.from_pretrained(tekken), make.byte_level()
    for tokenizer in (sentencepiece[0], *others):
        ids = tokenizer.encode(text := " a\n\t😀晴 é\ufffd", add_special_tokens=False)
        assert Vocabulary(tokenizer).spell(ids).decode() == text
