"""Divergences and the distillation loss where arithmetic goes wrong, against float64."""

import dataclasses
import math

import pytest
import torch
from support.views import view_of

from vllm_logits import Logits, View
from vllm_logits import transforms as T

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def result(logits, targets=None, **options):
    targets = torch.zeros(len(logits), dtype=torch.int64) if targets is None else targets
    return view_of(logits, targets, View(**options))


def without_tail(rows):
    return dataclasses.replace(rows, tail_logprobs=None)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def kl(p, q):
    return torch.xlogy(p, p / q).nan_to_num(0).sum(-1)


def divergence(p, q, beta):
    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def merged(logits, ids):
    probabilities = logits.double().softmax(-1)
    return torch.cat(
        [probabilities.gather(1, ids), probabilities.scatter(1, ids, 0).sum(1, True)], 1
    )


def with_gradient(loss, student):
    weights = student.clone().requires_grad_()
    value = loss(weights)
    return value.detach().double(), torch.autograd.grad(value.sum(), weights)[0]


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("view", ["dense", "top_k", "gather", "gather by row"])
def test_each_beta_and_its_gradient(beta, view):
    teacher, student = 2 * randn(5, 30), 2 * randn(5, 30, seed=1)
    ids, options, given = teacher.topk(4).indices, {"top_k": 4}, None
    if view == "gather":
        ids, given = torch.tensor([[7, 2, 9]] * 5), [7, 2, 7, 9]
    elif view == "gather by row":
        ids = student.topk(3).indices
        given = torch.cat([torch.full((5, 1), -1), ids, ids[:, :1]], 1)
    options = (
        {"dense": True} if view == "dense" else options if given is None else {"gather": given}
    )
    rows = result(teacher, temperature=1.5, **options)

    def want(weights):
        pair = [x.double() / 1.5 for x in (teacher, weights)]
        return divergence(
            *(x.softmax(1) if view == "dense" else merged(x, ids) for x in pair), beta
        )

    got = with_gradient(lambda x: T.distillation_loss(x, rows, beta, "none", given), student)
    torch.testing.assert_close(got, with_gradient(want, student), rtol=1e-4, atol=1e-5)
    for reduction in ("mean", "sum"):
        total = T.distillation_loss(student, rows, beta, reduction, given)
        assert total == pytest.approx(getattr(got[0], reduction)().item())


@pytest.mark.parametrize("beta", [0, 0.5])
def test_forbidden_tokens_leave_the_gradient_finite(beta):
    teacher, student = randn(2, 3, 8)
    teacher[:, 4:], student[:, 6:] = -math.inf, -math.inf
    for options in ({"dense": True}, {"top_k": 6}, {"top_k": 8}):
        rows = result(teacher, **options)
        loss, gradient = with_gradient(lambda x, r=rows: T.distillation_loss(x, r, beta), student)
        want = divergence(teacher.double().softmax(1), student.double().softmax(1), beta).mean()
        assert gradient.isfinite().all()
        assert loss == pytest.approx(want.item(), rel=1e-4)


def test_a_student_that_has_all_but_left_the_tail():
    teacher = 3 * randn(1, 151_936)
    ids = teacher.topk(20).indices
    student = teacher.scatter_add(1, ids, torch.full((1, 20), 20.0))
    got = with_gradient(lambda x: T.distillation_loss(x, result(teacher, top_k=20)), student)
    want = with_gradient(lambda x: kl(merged(teacher, ids), merged(x, ids)).mean(), student)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-6)
    assert got[0] > 10
    assert got[1].abs().max() > 0.01


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_tail_of_a_peaked_teacher_is_exact(beta, dtype):
    teacher = randn(9, 49_152)
    teacher[:, 5] = torch.linspace(12, 60, 9)
    teacher, student = teacher.to(dtype), torch.zeros(9, 49_152)
    rows = result(teacher, top_k=128, temperature=0.5)
    p, q = (merged(2 * x, rows.top_ids.long()) for x in (teacher, student))
    assert p[1:, -1].max() < 1e-9
    got = T.distillation_loss(student, rows, beta, "none")
    torch.testing.assert_close(got.double(), divergence(p, q, beta), **CLOSE)
    missing = T.missing_mass(rows, 0.5).double()
    torch.testing.assert_close(missing[:6], p[:6, -1], rtol=1e-4, atol=0)
    torch.testing.assert_close(T.kl_lower_bound(student, rows, 0.5).double(), kl(q, p), **CLOSE)


def test_the_tail_of_an_older_result_counts_as_at_least_a_millionth():
    old = without_tail(result(100 * torch.eye(1, 1000), top_k=1))
    want = kl(torch.tensor([0.001, 0.999]), torch.tensor([1, 1e-6]))
    assert T.distillation_loss(torch.zeros(1, 1000), old, 1) == pytest.approx(want.item())


@pytest.mark.parametrize("then", [lambda x: x, lambda x: x[:], lambda x: x.to(torch.float64)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_top_k_that_is_cut_shorter_does_not_keep_its_tail(in_place, then):
    def cut():
        rows = result(teacher, top_k=128)
        shorter = {"top_ids": rows.top_ids[:, :8], "top_logits": rows.top_logits[:, :8]}
        vars(rows).update(shorter if in_place else {})
        return then(rows if in_place else dataclasses.replace(rows, **shorter))

    teacher = 2 * randn(4, 500)
    assert T.distillation_loss(teacher, cut()).abs() < 1e-5
    torch.testing.assert_close(
        T.missing_mass(cut()).float(), T.missing_mass(result(teacher, top_k=8))
    )
    assert Logits.concat([cut(), then(result(teacher, top_k=8))]).tail_logprobs is None


def test_a_top_k_that_holds_every_possible_token_counts_as_dense():
    teacher, student = randn(2, 3, 8)
    teacher[:, 4:] = -math.inf
    want = kl(teacher.softmax(1), student.softmax(1))
    torch.testing.assert_close(T.kl_divergence(result(teacher, top_k=4), student), want)


@pytest.mark.parametrize("has_tail", [True, False])
@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounded_logits_give_no_probability_above_1_and_a_true_bound(dtype, has_targets, has_tail):
    p = 20 + randn(400, 500) * torch.linspace(1, 8, 400)[:, None]
    targets = p.argmax(1) if has_targets else torch.full((400,), -100)
    rounded = result(p, targets, top_k=16, dtype=dtype)
    rounded = rounded if has_tail else without_tail(rounded)
    assert T.softmax(rounded).sum(1).max() <= 1 + 1e-5
    for noise in (0, 0.05, 1):
        q = p + noise * randn(400, 500, seed=1)
        truth = kl(p.double().softmax(1), q.double().softmax(1))
        for theirs in (q, result(q, targets, top_k=16), result(q, targets, top_k=16, dtype=dtype)):
            assert ((bound := T.kl_lower_bound(rounded, theirs)) <= truth + 1e-5).all()
            assert (T.kl_lower_bound(theirs, rounded) <= T.kl_divergence(q, p) + 1e-5).all()
            unrounded = T.kl_lower_bound(result(p, targets, top_k=16), theirs)
            assert bound.mean() >= unrounded.mean() / 2 or noise < 1
        assert T.distillation_loss(q, rounded, reduction="none").min() > -1e-5


def test_a_single_float16_row_that_was_stored_in_bfloat16_gives_a_true_bound():
    for row in (20 + 3 * randn(40, 500)).half():
        rounded = result(row[None], torch.tensor([0]), top_k=16, dtype="bfloat16")
        assert T.kl_lower_bound(rounded, row[None].float()) < 1e-5


def test_a_model_that_computes_in_16_bits_loses_nothing_of_the_bound():
    p = (20 + 3 * randn(50, 500)).bfloat16()
    q = (p + 0.1 * randn(50, 500, seed=1)).bfloat16()
    ids = (top := result(p, top_k=16)).top_ids.long()
    want = kl(merged(p, ids), merged(q, ids)).float()
    torch.testing.assert_close(T.kl_lower_bound(top, q), want, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", [slice(None), 7])
def test_a_row_that_overflowed_gives_nan(bad, where):
    good = randn(2, 12)
    (broken := good.clone())[1, where] = bad
    for p in (good, result(good, top_k=2)):
        for q in (broken, result(broken, top_k=2)):
            for pair in ((p, q), (q, p)):
                assert T.kl_lower_bound(*pair).isnan().tolist() == [False, True]
    assert T.distillation_loss(broken, result(good, top_k=2)).isnan()


@pytest.mark.parametrize("view", [{"dense": True}, {"top_k": 9}, {"sample": 50, "seed": 0}])
def test_heads_that_are_padded_to_different_sizes(view):
    teacher, student = 3 * randn(2, 4, 300)

    def padded(logits, value):
        return torch.nn.functional.pad(logits, (0, 20), value=value)

    want = T.distillation_loss(student, result(teacher, **view)).item()
    for pair in ((padded(student, -9), teacher), (student, padded(teacher, -30))):
        assert T.distillation_loss(pair[0], result(pair[1], **view)) == pytest.approx(
            want, abs=1e-4
        )
    for pair in ((padded(student, 8), teacher), (student, padded(teacher, 12))):
        with pytest.raises(ValueError, match=r"320 logits a row and the other 300.*not padding"):
            T.distillation_loss(pair[0], result(pair[1], **view))


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        ({"top_k": 2}, {"beta": 1.5}, "beta must be a number from 0 to 1"),
        ({"top_k": 2}, {"reduction": "batchmean"}, "one of mean, sum, none"),
        ({"top_k": 2}, {"ids": [1]}, "ids are those of a gathered teacher"),
        ({"gather": [1, 2]}, {}, "Pass the ids of gather"),
        ({"gather": [1, 2]}, {"ids": [1]}, r"of shape \[3, 2\]"),
        ({"gather": [1, 2]}, {"ids": [1, 12]}, "from 0 to 11"),
        ({"sample": 2, "seed": 0}, {"beta": 1}, "Draws estimate only"),
    ],
)
def test_a_loss_that_cannot_be_had_is_refused(view, options, message):
    with pytest.raises(ValueError, match=message):
        T.distillation_loss(randn(3, 12), result(randn(3, 12), **view), **options)
