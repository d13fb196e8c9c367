"""The table of arrays, held against the classes that repeat its names."""

import dataclasses

import pytest
import torch
from support.views import view_of

from vllm_logits import Logits, View, arrays
from vllm_logits.arrays import ARRAYS, Wanted
from vllm_logits.logits import Array, aggregates, per_row_arrays
from vllm_logits.request.columns import Column, HeadShape, columns, result_bytes
from vllm_logits.request.settings import VIEWS
from vllm_logits.request.spec import wanted_by

# A value for each option of the table. A new option must be added here.
EVERY_OPTION = {
    "top_k": 2,
    "gather": [3, 0, 1],
    "sample": 4,
    "max_pool": True,
    "dense": True,
    "hidden": True,
    "layers": [1, 0],
}


def test_logits_has_a_documented_field_for_each_array():
    assert [x.name for x in dataclasses.fields(Logits) if x.type == Array] == list(ARRAYS)
    assert [name for name in ARRAYS if f" {name}: `[" not in Logits.__doc__] == []


def test_each_option_is_a_field_of_view_and_of_wanted():
    named = {array.option for array in ARRAYS.values()} - {None}
    assert named == set(arrays.OPTIONS) == EVERY_OPTION.keys()
    assert named <= {field.name for field in dataclasses.fields(View)}
    assert wanted_by(View()) == Wanted()


def test_the_lists_that_guard_a_model():
    assert VIEWS == (
        "statistics",
        "top_k",
        "gather",
        "sample",
        "max_pool",
        "dense",
        "hidden",
        "layers",
    )
    assert arrays.WIDE_OPTIONS == ("dense", "max_pool", "hidden", "layers")
    assert arrays.NARROW_OPTIONS == ("top_k", "gather", "sample")


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("options", [(), *zip(EVERY_OPTION), tuple(EVERY_OPTION)], ids=str)
def test_a_result_has_the_types_and_the_size_that_the_table_gives(options, dtype):
    view = View(**{option: EVERY_OPTION[option] for option in options}, dtype=dtype)
    rows = view_of(torch.randn(6, 5).bfloat16(), None, view)
    wanted, head = wanted_by(view), HeadShape.of(5, 5, torch.bfloat16, torch.bfloat16)
    found = {name: Column.of(array) for name, array in per_row_arrays(rows).items()}
    found |= {name: Column.of(array[None]) for name, array in aggregates(rows).items()}
    assert found == columns(wanted, head)
    per_row, once = result_bytes(wanted, head)
    assert sum(array.nbytes for array in rows.arrays().values()) == 6 * per_row + once


def test_hidden_states_and_logits_each_keep_their_own_type():
    head = HeadShape.of(3, 7, torch.bfloat16, torch.float32)
    found = columns(Wanted(dense=True, hidden=True), head)
    assert (found["hidden"], found["dense"]) == ((torch.bfloat16, (3,)), (torch.float32, (7,)))


def test_the_aggregates_of_pieces_merge_into_those_of_the_whole():
    logits, view = torch.randn(6, 5), View(**EVERY_OPTION)
    whole, *pieces = (aggregates(view_of(x, None, view)) for x in (logits, *logits.split(4)))
    assert whole.keys() == arrays.AGGREGATES.keys()
    torch.testing.assert_close(arrays.merge_aggregates(*pieces), whole)
    torch.testing.assert_close(arrays.merge_aggregates({}, whole), whole)
