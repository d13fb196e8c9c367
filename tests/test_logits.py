import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.oracle import assert_same

from vllm_logits import Logits, View
from vllm_logits.views import Column, apply_view, view_columns

VIEW = View(dense=True, top_k=2, gather=[3, 0], temperature=0.5, dtype="bfloat16")


@pytest.fixture
def rows():
    logits = torch.arange(20.0).view(4, 5) % 7
    logits[1, 2] = -torch.inf
    arrays = apply_view(VIEW, logits, torch.tensor([1, 2, 0, -100]))
    return Logits(start=10, vocab_size=5, temperature=0.5, **arrays)


def test_a_views_arrays_are_known_before_it_is_applied(rows):
    columns = {name: (a.dtype, a.shape[1:]) for name, a in rows.arrays().items()}
    assert columns == view_columns(VIEW, Column(torch.float32, (5,)), Column(torch.float32, (2,)))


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
    assert_same(Logits.load(Path(__file__).parent / "data/logits-v1.safetensors"), rows, atol=1e-6)


def test_a_failed_save_names_the_file(rows, tmp_path):
    with pytest.raises(OSError, match=r"Cannot write .*absent"):
        rows.save(tmp_path / "absent" / "rows")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not written by Logits.save"),
        ({"format": "vllm-logits/logits", "format_version": "2"}, "version is 2; upgrade"),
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
