import re

import numpy as np
import pytest
import torch

from vllm_logits import LogitsParams, View
from vllm_logits.params import parse_params, view_options


def test_the_dict_and_the_typed_form_are_the_same_thing():
    typed = LogitsParams(prompt=View(top_k=5, gather=[2, 1], dtype="bfloat16"), output=View())
    loose = {"top_k": np.int64(5), "gather": np.array([2, 1]), "dtype": torch.bfloat16}
    assert parse_params({"prompt": loose | {"start": None}, "output": {}}) == typed
    assert View(**view_options(typed.prompt)) == typed.prompt


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        ({}, "logits asks for nothing"),
        ({"promt": {}}, "logits.promt is not an option. Did you mean prompt?"),
        ({"prompt": {"Temp": 1}}, "logits.prompt.Temp is not an option. Did you mean temperature?"),
        ({"prompt": {3: 1}}, "logits.prompt.3 is not an option"),
        ({"prompt": {"\x1b[2J": 1}}, r"logits.prompt.\x1b[2J is not an option"),
        ({"prompt": True}, "logits.prompt must be a mapping of options"),
        ({"prompt": {"dense": 1}}, "logits.prompt.dense must be true or false, not 1"),
        (
            {"prompt": {"top_k": "5"}},
            "logits.prompt.top_k must be an integer of 1 or more, not '5'",
        ),
        ({"prompt": {"top_k": True}}, "logits.prompt.top_k must be an integer"),
        ({"prompt": {"top_k": -1}}, "logits.prompt.top_k must be an integer"),
        ({"prompt": {"gather": []}}, "logits.prompt.gather must be a list of one or more"),
        ({"prompt": {"gather": "12"}}, "logits.prompt.gather must be a list"),
        ({"prompt": {"gather": [1, -2]}}, "logits.prompt.gather[1] must be a token id"),
        ({"prompt": {"gather": [[1], [2, 3]]}}, "logits.prompt.gather[0] must be a token id"),
        ({"prompt": {"start": 1.5}}, "logits.prompt.start must be an integer"),
        ({"output": {"start": 1}}, "logits.output.start applies to the prompt only"),
        ({"output": {"temperature": 0}}, "logits.output.temperature must be a number from"),
        ({"output": {"temperature": float("nan")}}, "logits.output.temperature must be a number"),
        ({"output": {"dtype": "int8"}}, "logits.output.dtype must be one of float32"),
        ({"prompt": {"seed": 1}}, "logits.prompt.seed seeds the draws of sample"),
        ({"prompt": {"sample": 2, "seed": 2**63}}, "logits.prompt.seed must be an integer that"),
        ({"processed": {"hidden": True}}, "logits.processed.hidden would be the same as output's"),
        ({"in_prompt_logprobs": "yes"}, "logits.in_prompt_logprobs must be true or false"),
    ],
)
def test_an_error_names_the_option(ask, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_params(ask)
