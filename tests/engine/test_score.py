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


def test_a_client_in_the_engines_place_is_pointed_to_its_own_method():
    with pytest.raises(ValueError, match=r"use Client\.score"):
        vllm_logits.score(vllm_logits.Client("http://localhost:1"), "Hi")
