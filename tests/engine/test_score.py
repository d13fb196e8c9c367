"""`vllm_logits.score`."""

import functools

import pytest
from support.scoring import *  # noqa: F403

import vllm_logits


@pytest.fixture
def score(llm):
    return functools.partial(vllm_logits.score, llm)


@pytest.fixture
def prefilled(llm):
    return lambda: llm.collective_rpc("computed_tokens")[0]


def test_choices_keep_within_the_engines_limit_on_ids(llm, score, monkeypatch):
    settings = {"logits": {"max_ids_per_row": 3}}
    monkeypatch.setattr(llm.llm_engine.vllm_config, "additional_config", settings)
    assert [rows.target_ids.item() for rows in score(["Hi"] * 7, [[i] for i in range(7)])] == [
        *range(7)
    ]
    with pytest.raises(ValueError, match=r"(?s)this engine allows 3.*This was prompt 1"):
        score(["a", "b"], views=[{}, {"top_k": 4}])


def test_a_client_in_the_engines_place_is_pointed_to_its_own_method():
    with pytest.raises(ValueError, match=r"use Client\.score"):
        vllm_logits.score(vllm_logits.Client("http://localhost:1"), "Hi")
