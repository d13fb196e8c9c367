"""`Logits.show`. The test tokenizer has a token for each byte, so characters span tokens."""

import re
from xml.etree import ElementTree

import pytest
import torch
from support.models import VOCAB, tokenizer

from vllm_logits import Logits, kernels

HOSTILE = '<img src=x onerror="alert(1)"></span>&amp; $x$ [red]\x1b[2J\u202e'


def rows_of(text, logits_of_targets=9.0, **options):
    ids = torch.tensor(tokenizer().encode(text))
    logits = torch.zeros(len(ids) + 1, VOCAB)
    logits[range(len(ids)), ids] = torch.as_tensor(logits_of_targets)
    return kernels.reduce(logits, [*ids.tolist(), -100], **{"top_k": 2} | options)


def spans(shown):
    """Parses the HTML strictly, and returns the elements of its text."""
    page = ElementTree.fromstring(shown._repr_html_())
    assert {each.tag for each in page.iter()} == {"div", "span"}
    assert {name for each in page.iter() for name in each.attrib} <= {"class", "style", "title"}
    return list(page[0])


def test_a_character_of_several_tokens_is_one_piece_that_lists_them_all():
    pieces = spans(rows_of("é猫👩\u200d🔬!\n").show(tokenizer()))
    assert [each.text for each in pieces] == [*"é猫👩\u200d🔬!", "↵\n", " (next)"]
    assert [each.get("title").count("rank 1") for each in pieces] == [2, 3, 4, 3, 4, 1, 1, 0]
    assert '"!" 96.9%, rank 1, position 16, entropy 0.31' in pieces[5].get("title")


def test_bytes_of_a_cut_character_and_gaps_are_shown():
    shown = rows_of("a猫b")[[0, 1, 3, 4]].show(tokenizer())
    assert "".join(each.text for each in spans(shown)) == r"a\xe7 … \xabb"


def test_text_stays_text_in_a_page_and_in_a_terminal():
    shown, escaped = rows_of(HOSTILE).show(tokenizer()), HOSTILE[:-5] + r"\x1b[2J\u202e"
    assert "".join(each.text for each in spans(shown)) == f"{escaped} (next)"
    assert re.sub(r"\x1b\[[\d;]+m", "", str(shown)).startswith(f"{escaped} (next)\n")


def test_a_token_that_is_markup_is_escaped_in_the_hover_too():
    (own := tokenizer()).add_tokens(['"><b>'])
    rows = kernels.reduce(torch.eye(VOCAB + 2)[-2:], [VOCAB, VOCAB + 1], 2)
    marked, padding = spans(rows.show(own))
    assert (marked.text, padding.text) == ('"><b>', f"<id {VOCAB + 1}>")
    assert marked.get("title").count('><b>"') == 2


@pytest.mark.parametrize(
    ("by", "levels"), [("logprob", [0, 1, 2, 3]), ("entropy", [0, 3, 3, 3]), ("rank", [0, 0, 0, 3])]
)
def test_colours_follow_the_measure(by, levels, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = rows_of("abcd", [9.0, 4.0, 2.0, -1.0]).show(tokenizer(), by)
    opacities = [float(re.search(r",([\d.]+)\)", x.get("style"))[1]) for x in spans(shown)[:4]]
    assert opacities == [(0, 0.16, 0.36, 0.62)[level] for level in levels]
    codes = re.findall(r"\x1b\[([\d;]+)m[a-d]", str(shown))[:4]
    assert codes == [("32", "36", "33", "1;31")[level] for level in levels]


def test_dense_rows_give_alternatives_and_bad_arguments_are_named():
    rows = rows_of("a", top_k=0)
    assert spans(rows.show(tokenizer()))[0].get("title").count("%") == 1
    rows.dense = torch.zeros(2, VOCAB)
    assert spans(rows.show(tokenizer()))[0].get("title").count('"') >= 12
    with pytest.raises(ValueError, match="by must be one of logprob, entropy, rank"):
        rows.show(tokenizer(), "colour")
    with pytest.raises(ValueError, match="tokenizer must be the model's tokenizer"):
        rows.show("gpt2")
    with pytest.raises(ValueError, match=r"no statistics to show.*Head.view"):
        Logits(vocab_size=9, hidden=torch.zeros(2, 3)).show(tokenizer())
