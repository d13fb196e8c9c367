"""Retrieval by the documented route, on the real model.

The questions of data/questions.tsv are model-written, and took no part in choosing the method.
"""

import collections
import json
import math
import re

import pytest
import torch
from support.commands import forked, succeeds
from support.docs import ROOT
from support.models import SMOLLM
from support.views import view_of

from vllm_logits import View, open_store, transforms

EXAMPLE = {
    "What makes bread rise?": "sourdough",
    "How do bees find flowers?": "hive",
    "Why does the Moon cause tides?": "gravity",
    "How is coffee made?": "Espresso",
    "Which animal lives in the desert?": "Camels",
    "How do ships avoid rocks?": "lighthouse",
}


@pytest.mark.wide
@pytest.mark.usefixtures("real_models")
def test_questions_find_their_answers_in_the_exported_vectors(tmp_path):
    def vectors(name, texts):
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
        store, file = tmp_path / name, tmp_path / f"{name}.jsonl"
        flags = ["--sparse=128", "--max-model-len=64"]
        succeeds(forked("dump", SMOLLM, tmp_path / f"{name}.txt", store, *flags))
        assert sum(shard.stat().st_size for shard in store.glob("0*")) < 1000 * len(texts)
        assert len(open_store(store)[0].sparse.ids) == 128
        succeeds(forked("export", store, file, "--layout", "anserini"))
        lines = map(json.loads, file.read_text().splitlines())
        return {texts[int(line["id"])]: line["vector"] for line in lines}

    lines = (ROOT / "tests/data/questions.tsv").read_text().splitlines()[1:]
    new = dict(line.split("\t") for line in lines)
    passages = (ROOT / "examples/passages.txt").read_text().splitlines()
    index, queries = vectors("index", [*passages, *new.values()]), vectors("q", [*EXAMPLE, *new])

    def is_found(question, answer, among=3):
        def score(text):
            return sum(w * index[text].get(term, 0) for term, w in queries[question].items())

        return any(answer in text for text in sorted(index, key=score)[-among:])

    found = [sum(is_found(*pair) for pair in pairs.items()) for pairs in (EXAMPLE, new)]
    print(f"in the top 3 of {len(index)}: {found[0]} of 6, and {found[1]} of {len(new)}")
    assert found[0] >= 5
    assert found[1] >= 10  # chance would find one

    # Each passage's longest word that no other has.
    words = [re.findall(r"[A-Za-z]+", text) for text in index]
    counts = collections.Counter(word.lower() for own in words for word in set(own))
    rare = [
        max((x for x in own if counts[x.lower()] == 1), key=len) for own in words[: len(passages)]
    ]
    queries = vectors("words", rare)
    firsts = sum(is_found(*pair, among=1) for pair in zip(rare, passages, strict=True))
    print(f"first, for one word: {firsts} of {len(rare)}")
    assert firsts >= 33


@pytest.mark.parametrize("view", [{"dense": True}, {"top_k": 3}])
def test_the_weights(view):
    def text(*rows, targets):
        return view_of(torch.tensor(rows).log() + 7, torch.tensor(targets), View(**view))

    first = text([0.7, 0.2, 0.1, 0], [0.1, 0.1, 0.8, 0], targets=[1, -100])
    second = text([0.1, 0.5, 0.4, 0], targets=[-100])
    ours, theirs = transforms.sparse_vectors([first, second])
    lift = [math.log1p(math.log(ratio) / 2 / 3) for ratio in (7, 2, 2.5)]
    assert ours.ids.tolist() == [1, 0, 2]
    assert ours.weights.tolist() == pytest.approx([-0.4 * math.log(0.2), *lift[:2]], abs=1e-5)
    background = transforms.sparse_background([first, second])
    [again] = transforms.sparse_vectors([second], background, top_n=1, scale=100)
    assert theirs.ids.tolist() == again.ids.tolist() == [1]
    assert again.weights.tolist() == [round(100 * lift[2])]
    for texts, message in (([first], "its own background"), (torch.ones(2, 4), "a result with")):
        with pytest.raises(ValueError, match=message):
            transforms.sparse_vectors(texts)
