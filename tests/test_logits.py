import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from support.models import tokenizer
from support.oracle import assert_same
from support.views import view_of

from vllm_logits import Logits, View
from vllm_logits.request import columns as layout
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.spec import ViewSpec

VIEW = View(dense=True, top_k=2, gather=[3, 0], temperature=0.5, dtype="bfloat16")


@pytest.fixture
def rows():
    logits = torch.arange(20.0).view(4, 5) % 7
    logits[1, 2] = -torch.inf
    return view_of(logits, torch.tensor([1, 2, 0, -100]), VIEW, start=10)


def test_a_views_arrays_are_known_before_it_is_applied(rows):
    columns = {name: (a.dtype, a.shape[1:]) for name, a in rows.arrays().items()}
    head = HeadShape(Column(torch.float32, (2,)), Column(torch.float32, (5,)))
    assert columns == layout.columns(ViewSpec.of(VIEW, range(4), 5).wanted, head)


def test_slices_know_their_position_and_join_again(rows):
    assert [(piece.start, len(piece)) for piece in (rows[1:3], rows[-1], rows[9:])] == [
        (11, 2),
        (13, 1),
        (14, 0),
    ]
    assert_same(Logits.concat([rows[:0], rows[:1], rows[1:]]), rows)
    assert_same(Logits.concat(rows), rows)
    with pytest.raises(ValueError, match="consecutive"):
        rows[::2]


@pytest.mark.parametrize(
    ("index", "numbers"),
    [
        ([3, 0, -1], [3, 0, 3]),
        (torch.tensor([2]), [2]),
        (np.arange(4)[::-2], [3, 1]),
        (range(1, 3), [1, 2]),
        (pandas.Series([2, 0], index=[7, 9]), [2, 0]),
        ([True, False, True, True], [0, 2, 3]),
        (torch.tensor([False, True, False, True]), [1, 3]),
        (np.zeros(4, bool), []),
        ([], []),
    ],
)
def test_a_mask_or_a_list_gives_those_rows_with_their_positions(rows, index, numbers, tmp_path):
    rows[index].save(tmp_path / "rows")
    for chosen in (rows[index], Logits.load(tmp_path / "rows")):
        assert chosen.positions.tolist() == [10 + number for number in numbers]
        want = {name: array[numbers] for name, array in rows.arrays().items()}
        torch.testing.assert_close(chosen.arrays(), want, rtol=0, atol=0, equal_nan=True)
    assert rows[[0, 2, 3]][[2, 1]].positions.tolist() == [13, 12]


def test_only_all_the_rows_keep_their_maximum(rows):
    rows.pooled = rows.dense.amax(0)
    assert torch.equal(rows[[3, 2, 1, 0]].pooled, rows.pooled)
    assert rows[[0, 0, 1, 2]].pooled is None
    assert rows[[]].pooled.isneginf().all()


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0, 4], "Row 4 is outside these 4 rows"),
        ([-5], "Row -5 is outside"),
        ([True, False], "The mask has 2 entries, but there are 4 rows"),
        ([0.5], "a list of integers or a mask"),
        ((0, 1), "For a column, index an array"),
        ((slice(None), 1), "For a column, index an array"),
        ("entropy", "For a column, index an array"),
    ],
)
def test_a_bad_index_is_named(rows, index, message):
    with pytest.raises(IndexError, match=message):
        rows[index]


@pytest.fixture
def gapped(rows):
    return Logits.concat([rows[:1], rows[2:]])


def test_positions_follow_the_rows_through_every_operation(rows, gapped, tmp_path):
    assert (rows.positions.tolist(), rows.positions.dtype) == ([10, 11, 12, 13], torch.int64)
    gapped.save(tmp_path / "rows")
    copies = [Logits.load(tmp_path / "rows"), pickle.loads(pickle.dumps(gapped))]
    for each in (gapped, gapped.to("cpu"), Logits.concat(gapped), *copies):
        assert (each.start, each.positions.tolist()) == (10, [10, 12, 13])
    assert_same(gapped[1:], rows[2:])
    assert (gapped[-1].start, gapped[3:].start, len(gapped[3:].positions)) == (13, 14, 0)
    assert dataclasses.replace(gapped, start=0).positions.tolist() == [0, 2, 3]
    assert len(dataclasses.replace(gapped, **rows[:2].arrays()).positions) == 2


def without_tail(rows):
    return dataclasses.replace(rows, tail_logprobs=None)


def test_a_file_is_of_the_oldest_version_that_can_hold_it(rows, gapped, tmp_path):
    gapped = without_tail(gapped)
    for each, version in ((without_tail(rows), "1"), (gapped, "2"), (rows, "4")):
        each.save(tmp_path / "rows")
        with safetensors.safe_open(tmp_path / "rows", "pt") as file:
            assert file.metadata()["format_version"] == version
    assert_same(
        Logits.load(Path(__file__).parent / "data/logits-v2.safetensors"), gapped, atol=1e-6
    )


def test_log_probabilities_are_at_the_views_temperature(rows):
    want = (rows.dense.float() / 0.5).log_softmax(1)
    torch.testing.assert_close(rows.top_logprobs, want.gather(1, rows.top_ids.long()))
    torch.testing.assert_close(rows.gathered_logprobs, want[:, [3, 0]])
    torch.testing.assert_close(rows.target_logprobs[:3], want[range(3), [1, 2, 0]])
    assert rows.target_logprobs[3].isnan()
    bare = Logits(vocab_size=5, hidden=torch.ones(1, 2))
    assert bare.target_logprobs is bare.top_logprobs is bare.gathered_logprobs is None


def test_a_rounded_logit_never_has_a_probability_above_one():
    rows = view_of(torch.tensor([[30.2, 0]]), None, View(top_k=1, dtype="bfloat16"))
    assert rows.top_logits.item() > rows.logsumexp.item()
    assert rows.top_logprobs.item() == 0


def test_a_dtype_casts_logits_and_never_ids_or_statistics():
    view = View(dense=True, top_k=1, gather=[1], sample=1, max_pool=True, hidden=True)
    rows = view_of(100 * torch.eye(8000)[7042:7043], torch.tensor([7042]), view)
    like = torch.ones(1).bfloat16()
    for cast in (rows.to(like.dtype), rows.to("cpu", like.dtype), rows.to(like)):
        changed = {
            name for name, a in cast.arrays().items() if a.dtype != getattr(rows, name).dtype
        }
        assert changed == {"dense", "top_logits", "gathered", "pooled", "hidden"}
        assert cast.top_ids.item() == cast.sample_ids.item() == cast.target_ids.item() == 7042
    with pytest.raises(ValueError, match="dtype must be a floating-point dtype"):
        rows.to(torch.int32)


def test_to_pandas(gapped):
    table = gapped.to_pandas(tokenizer())
    assert table.position.tolist() == [10, 12, 13]
    assert (table.token[:2].tolist(), table.token.isna().tolist()[2]) == (['"', "!"], True)
    assert table.logprob[:2].tolist() == gapped.target_logprobs[:2].tolist()
    assert table["rank"].tolist() == gapped.target_ranks.tolist()
    assert table.entropy.tolist() == gapped.entropy.tolist()
    assert (table.top_ids[0], table.top_tokens[0]) == ([4, 3], ["%", "$"])
    assert table.top_logprobs[0] == gapped.top_logprobs[0].tolist()
    assert list(Logits(vocab_size=5, hidden=torch.ones(1, 2)).to_pandas()) == ["position"]
    assert table.gathered[0] == gapped.gathered[0].tolist()
    assert table.gathered_logprobs[0] == gapped.gathered_logprobs[0].tolist()
    assert gapped[:0].to_pandas(tokenizer()).shape == (0, 11)


def test_to_pandas_shows_a_part_of_a_character_as_its_vocabulary_entry():
    ids = torch.tensor(tokenizer().encode("晴 a"))
    table = Logits(vocab_size=300, target_ids=ids).to_pandas(tokenizer())
    assert table.token.tolist() == [*tokenizer().tokenize("晴"), " ", "a"]


def test_a_pooled_row_follows_its_rows(rows):
    first, second = rows[:1], rows[1:]
    for piece in (first, second):
        piece.pooled = piece.dense.amax(0)
    whole = Logits.concat([first, second[:0], second])
    assert torch.equal(whole.pooled, rows.dense.amax(0))
    assert (len(whole), whole[:].pooled is whole.pooled, whole[1:].pooled) == (4, True, None)


def test_pieces_of_different_views_do_not_join(rows):
    other = Logits(vocab_size=5, temperature=0.5, dense=rows.dense)
    with pytest.raises(ValueError, match="different views"):
        Logits.concat([rows, other])
    with pytest.raises(ValueError, match="same number of rows"):
        Logits(vocab_size=5, dense=rows.dense, entropy=rows.entropy[:1])


def test_repr_is_short(rows):
    assert repr(rows) == (
        "Logits(rows=4, start=10, vocab_size=5, temperature=0.5, dense=bfloat16[4, 5], "
        "top_ids=int32[4, 2], top_logits=bfloat16[4, 2], gathered=bfloat16[4, 2])"
    )


def test_a_pickled_slice_leaves_the_other_rows_behind():
    rows = Logits(vocab_size=1000, dense=torch.randn(100, 1000))
    pickled = pickle.dumps(rows[3])
    assert len(pickled) < 6000
    assert_same(pickle.loads(pickled), rows[3])


@pytest.mark.parametrize("part", [slice(None), slice(1, 3), slice(0)])
def test_save_and_load(rows, tmp_path, part):
    rows[part].save(tmp_path / "rows")
    assert_same(Logits.load(tmp_path / "rows"), rows[part])
    assert [file.name for file in tmp_path.iterdir()] == ["rows"]
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "rows").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_loaded_rows_outlive_their_file(rows, tmp_path):
    rows.save(tmp_path / "rows")
    loaded = Logits.load(tmp_path / "rows")
    (tmp_path / "rows").write_bytes(bytes(2000))
    assert_same(loaded, rows)


def test_format_version_1_opens(rows):
    old = Logits.load(Path(__file__).parent / "data/logits-v1.safetensors")
    assert_same(old, without_tail(rows), atol=1e-6)
    assert_same(Logits.concat([old[:2], rows[2:]]), old, atol=1e-6)


def test_a_failed_save_names_the_file(rows, tmp_path):
    with pytest.raises(OSError, match=r"Cannot write .*absent"):
        rows.save(tmp_path / "absent" / "rows")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not written by Logits.save"),
        ({"format": "vllm-logits/logits", "format_version": "5"}, "version is 5; upgrade"),
        ({"format": "vllm-logits/logits", "format_version": "1"}, "damaged"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, metadata, message):
    safetensors.torch.save_file({"dense": torch.zeros(1, 2)}, tmp_path / "other", metadata)
    with pytest.raises(ValueError, match=f"Cannot load .*other: .*{message}"):
        Logits.load(tmp_path / "other")


def test_a_cut_file_is_named(rows, tmp_path):
    rows.save(path := tmp_path / "rows")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="damaged"):
        Logits.load(path)
