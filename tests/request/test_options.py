import dataclasses
import json
import pickle
import re

import numpy as np
import pytest
import torch

from vllm_logits import LogitsParams, View
from vllm_logits.request import id_lists
from vllm_logits.request.id_lists import checking_once
from vllm_logits.request.options import parse_params, view_options


def test_the_dict_and_the_typed_form_are_the_same_thing():
    typed = LogitsParams(prompt=View(top_k=5, gather=[2, 1], dtype="bfloat16"), output=View())
    loose = {"top_k": np.int64(5), "gather": np.array([2, 1]), "dtype": torch.bfloat16}
    assert parse_params({"prompt": loose | {"start": None}, "output": {}}) == typed
    assert View(**view_options(typed.prompt)) == typed.prompt


@pytest.mark.parametrize("ids", [[2, 1], [[2, 1], [0, -1]]])
def test_a_view_is_a_plain_value_that_later_changes_to_its_arguments_leave_alone(ids):
    given = np.array(ids)
    view = View(gather=given, spans=torch.tensor([[0, 1], [1, 2]]))
    given[:] = 9
    assert np.array(view.gather).tolist() == ids
    assert view.spans == ((0, 1), (1, 2))
    twins = [
        View(**json.loads(json.dumps(view_options(view)))),
        View(**vars(view)),
        View(**dataclasses.asdict(view)),
        dataclasses.replace(view),
        pickle.loads(pickle.dumps(view)),
    ]
    assert {view, *twins} == {view}


@pytest.mark.parametrize("wrong", [1.0, True])
def test_an_id_is_checked_even_if_its_list_equals_the_one_before(wrong):
    with checking_once():
        View(gather=list(range(300)))
        with pytest.raises(ValueError, match=r"gather\[1\] must be a token id"):
            View(gather=[0, wrong, *range(2, 300)])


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
        (
            {"prompt": {"gather": [[1, 2], [3]]}},
            "that of list 1 is 1. Pad the shorter lists with -1",
        ),
        ({"prompt": {"gather": [[1], 2]}}, "logits.prompt.gather[1] must be a list of token ids"),
        ({"prompt": {"gather": [1, [2]]}}, "logits.prompt.gather[1] must be a token id"),
        ({"prompt": {"gather": [[1], [-2]]}}, "logits.prompt.gather[1][0] must be a token id"),
        ({"prompt": {"gather": [[1], [True]]}}, "logits.prompt.gather[1][0] must be a token id"),
        ({"prompt": {"gather": [1, -1]}}, "logits.prompt.gather[1] must be a token id"),
        ({"prompt": {"gather": [[]]}}, "logits.prompt.gather[0] must be a list of one or more"),
        ({"prompt": {"gather": torch.ones(2, 2).bfloat16()}}, "gather[0][0] must be a token id"),
        ({"prompt": {"gather": np.ones((1, 1, 1), int)}}, "gather[0][0] must be a token id"),
        ({"prompt": {"gather": np.array([2**40])}}, "logits.prompt.gather holds the id 1099"),
        ({"prompt": {"gather": {"dtype": "int32"}}}, "logits.prompt.gather must be a list, or {"),
        ({"prompt": {"gather": range(10**12)}}, "gather asks for 1,000,000,000,000 ids a row"),
        ({"prompt": {"sample": 2**20 + 1}}, "sample asks for 1,048,577 ids a row; the limit is"),
        ({"output": {"gather": [[1]]}}, "logits.output.gather takes a list for each row only in"),
        ({"output": {"spans": [[0, 1]]}}, "logits.output.spans applies to the prompt only"),
        ({"prompt": {"spans": [[0, 1]], "start": 1}}, "logits.prompt.spans takes the place of"),
        ({"prompt": {"spans": []}}, "logits.prompt.spans must be a list of one or more"),
        ({"prompt": {"spans": [2, 5]}}, "logits.prompt.spans[0] must be a pair [first, stop]"),
        ({"prompt": {"spans": [[3, 3]]}}, "logits.prompt.spans[0] must be a pair [first, stop]"),
        ({"prompt": {"spans": [[-2, 3]]}}, "logits.prompt.spans[0] must be a pair [first, stop]"),
        ({"prompt": {"spans": [[0, 1.5]]}}, "logits.prompt.spans[0][1] must be a position"),
        ({"prompt": {"spans": [[0, 3], [2, 4]]}}, "logits.prompt.spans[1] begins at 2, but the"),
        ({"prompt": {"spans": [[4, 5], [0, 1]]}}, "logits.prompt.spans[1] begins at 0, but the"),
        ({"prompt": {"temperature": True}}, "logits.prompt.temperature must be a number"),
        ({"prompt": {"temperature": 10**400}}, "logits.prompt.temperature must be a number"),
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


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("spans", "spans has 1,000,000 spans; the limit is 524,288"),
        ("next_ids", "next_ids has 1,000,000 ids; the limit is 256"),
    ],
)
def test_a_list_is_counted_before_its_entries_are_read(option, message):
    with pytest.raises(ValueError, match=message):
        parse_params({"prompt": {option: [None] * 10**6}})


@pytest.mark.parametrize("option", ["spans", "gather"])
def test_a_long_table_is_checked_with_no_python_call_for_each_row(option, monkeypatch):
    table, calls, is_list = [[2 * i, 2 * i + 1] for i in range(1000)], [], id_lists._is_list
    monkeypatch.setattr(id_lists, "_is_list", lambda value: calls.append(1) or is_list(value))
    for given in (table, np.array(table)):
        assert np.array(getattr(View(**{option: given}), option)).tolist() == table
    assert len(calls) < 10
