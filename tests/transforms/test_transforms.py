"""Each transform against a row-by-row computation in Python floats."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.views import view_of

from vllm_logits import Logits, View
from vllm_logits import transforms as T

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
V = 12
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
temperatures = st.sampled_from([1.0, 0.4, 2.5])
sizes = st.integers(1, V)
# Ids 2 and 4 tie in the first row, and id 7 ties with them in the second.
TIED = torch.zeros(2, V, device=DEVICE)
TIED[[0, 0, 1], [2, 4, 7]] = 3


@st.composite
def rows(draw, masked=(0, 0, 0.4, 0.9)):
    """Three rows, with at least one finite logit each. bfloat16 brings ties."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    logits = torch.randn(3, V, generator=generator) * 2 + draw(st.sampled_from([0, 20]))
    hidden = torch.rand(3, V, generator=generator) < draw(st.sampled_from(masked))
    hidden[:, 5] = False
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    return logits.masked_fill(hidden, -math.inf).to(DEVICE, dtype)


def result(logits, targets=None, **options):
    targets = torch.full((len(logits),), 5) if targets is None else targets
    return view_of(logits, targets.to(logits.device), View(**options))


def probabilities(row, temperature=1.0, kept=range(V)):
    weights = [math.exp((x - max(row)) / temperature) * (i in kept) for i, x in enumerate(row)]
    return [weight / sum(weights) for weight in weights]


def ranked(row):
    return sorted(range(V), key=lambda i: -row[i])


def kl(p, q):
    return sum(a * math.log(a / b) if b else math.inf for a, b in zip(p, q, strict=True) if a)


def close(got, want, tolerance=2e-5):
    want = torch.tensor(want, dtype=torch.float64)
    torch.testing.assert_close(
        torch.as_tensor(got).double().cpu(), want, rtol=tolerance, atol=tolerance
    )


def refusal(task, logits, k, suffices):
    """Returns the pattern of the refusal that the top k logits must get, or None if they must not.

    A row needs no more logits if it has at most k finite ones, or if `suffices(row)`.
    """
    short = sum(
        k < V and math.isfinite(row[ranked(row)[k]]) and not suffices(row)
        for row in logits.tolist()
    )
    cause = f"{task} reaches beyond the top {k} logits in {short} of {len(logits)} rows"
    return f"^{re.escape(cause)}.*Ask for a larger top_k" if short else None


def check_from_top_k(transform, task, suffices, logits, k, **view):
    """A top-k result gives the dense answer in its columns where it can, and is refused if not."""
    top, dense = result(logits, top_k=k, **view), transform(logits)
    if cause := refusal(task, logits, k, suffices):
        with pytest.raises(ValueError, match=cause):
            transform(top)
        return
    got = transform(top)
    assert got.isfinite().sum() == dense.isfinite().sum()
    close(got, dense.gather(1, top.top_ids.long()).tolist())


@seeded
@given(rows(), temperatures, sizes)
def test_softmax_and_missing_mass(logits, temperature, k):
    want = torch.tensor([probabilities(row, temperature) for row in logits.tolist()])
    close(T.softmax(logits, temperature), want.tolist())
    top = result(logits, top_k=k, temperature=temperature)
    want = want.gather(1, top.top_ids.long().cpu())
    close(T.softmax(top, temperature), want.tolist())
    close(T.missing_mass(top, temperature), (1 - want.sum(1)).tolist())


@seeded
@given(rows(), temperatures, sizes, st.sampled_from([0.07, 0.43, 0.91, 1]), sizes)
def test_truncations_renormalise(logits, temperature, k, p, given_k):
    def nucleus(row):
        mass = itertools.accumulate(probabilities(row, temperature)[i] for i in ranked(row))
        return ranked(row)[: 1 + sum(total < p or p == 1 for total in mass)]

    def near_best(row):
        return [i for i in range(V) if math.exp((row[i] - max(row)) / temperature) >= p]

    def check(transform, value, kept, needed):
        """`needed(row)` is the number of top logits that show which tokens are `kept`."""

        def run(source):
            return transform(source, value, temperature)

        def suffices(row):
            return needed(row) <= given_k

        want = [probabilities(row, temperature, kept(row)) for row in logits.tolist()]
        close(run(logits).exp(), want)
        task = f"{transform.__name__}({value})"
        check_from_top_k(run, task, suffices, logits, given_k, temperature=temperature)

    check(T.top_k, k, lambda row: ranked(row)[:k], lambda row: k)
    check(T.top_p, p, nucleus, lambda row: len(nucleus(row)))
    check(T.min_p, p, near_best, lambda row: len(near_best(row)) + 1)


@seeded
@given(rows(), st.sets(st.integers(0, V - 1)), st.sets(st.integers(0, V - 1)), sizes)
def test_masks(logits, keep, drop, k):
    def masked(x):
        return T.mask(
            x, keep=keep, drop=drop, rule=lambda ids, values: (ids % 3 > 0) | (values > 1)
        )

    def allowed(i, x):
        return i in keep - drop and (i % 3 > 0 or x > 1)

    want = [[x if allowed(i, x) else -math.inf for i, x in enumerate(r)] for r in logits.tolist()]
    assert masked(logits).tolist() == want
    check_from_top_k(masked, "This mask", lambda row: keep - drop <= {*ranked(row)[:k]}, logits, k)


@seeded
@given(rows(), st.sampled_from([0.2, 1.0, 2.0]))
def test_each_row_is_tempered_to_the_entropy_or_as_near_as_it_can_be(logits, target):
    logprobs, found = T.temper_to_entropy(logits, target)
    for row, got, temperature in zip(logits.tolist(), logprobs.exp(), found.tolist(), strict=True):
        close(got, want := probabilities(row, temperature), 1e-4)
        low, high = math.log(row.count(max(row))), math.log(sum(map(math.isfinite, row)))
        close(-sum(p * math.log(p) for p in want if p), min(max(target, low), high), 1e-4)


@seeded
@given(rows(), rows(), temperatures, sizes, sizes)
def test_kl_and_its_bound(p, q, temperature, k_p, k_q):
    pairs = [[probabilities(row, temperature) for row in x.tolist()] for x in (p, q)]
    want = torch.tensor([kl(*pair) for pair in zip(*pairs, strict=True)])
    close(T.kl_divergence(p, q, temperature), want.tolist())
    close(T.kl_lower_bound(p, q, temperature), want.tolist())
    top_p, top_q = (result(x, top_k=k, temperature=temperature) for x, k in ((p, k_p), (q, k_q)))
    for pair in ((top_p, q), (p, top_q), (top_p, top_q)):
        bound = T.kl_lower_bound(*pair, temperature).cpu()
        assert ((bound >= -1e-4) & (bound <= want + 1e-4 * (1 + want))).all()


@seeded
@given(rows(masked=[0]), rows(masked=[0]), st.integers(1, V // 2))
def test_the_top_k_loss_counts_the_rest_as_one_token(teacher, student, k):
    losses = []
    for ours, theirs in zip(teacher.tolist(), student.tolist(), strict=True):
        top = [[probabilities(row, 2)[i] for i in ranked(ours)[:k]] for row in (ours, theirs)]
        losses.append(kl(*([*each, 1 - sum(each)] for each in top)))
    loss = T.distillation_loss(student, result(teacher, top_k=k, temperature=2))
    close(loss, sum(losses) / 3, 1e-3)


def test_the_sampled_loss_and_its_gradient_are_unbiased_and_the_top_k_one_is_not():
    torch.manual_seed(0)
    teacher, student = torch.randn(2, 4, V, device=DEVICE)
    teacher[:, 0] = -math.inf

    def loss_and_gradient(**view):
        weights = student.clone().requires_grad_()
        loss = T.distillation_loss(weights, result(teacher, temperature=1.5, **view))
        return torch.cat([loss[None], torch.autograd.grad(loss, weights)[0].flatten()])

    exact = loss_and_gradient(dense=True)
    sampled = torch.stack([loss_and_gradient(sample=20, seed=seed) for seed in range(400)])
    assert ((sampled.mean(0) - exact).abs() <= 4 * sampled.std(0) / 20 + 1e-6).all()
    assert (loss_and_gradient(top_k=3) - exact).abs().max() > 0.05


@seeded
@given(rows(), temperatures)
def test_perplexity_and_calibration_error(logits, temperature):
    targets, want = (
        torch.tensor([5, -100, 5]),
        [probabilities(r, temperature) for r in logits[::2].tolist()],
    )
    bins = [[p for p in want if min(int(max(p) * 3), 2) == b] for b in range(3)]
    error = sum(abs(sum(max(p) - (p.index(max(p)) == 5) for p in each)) for each in bins) / 2
    top = result(logits, targets, top_k=1, temperature=temperature)
    for arguments in ((logits, targets), (top, None)):
        close(T.perplexity(*arguments, temperature), (want[0][5] * want[1][5]) ** -0.5, 1e-4)
        close(T.calibration_error(*arguments, temperature, bins=3), error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("truth", [0.5, 2.0])
def test_a_fit_finds_the_temperature_that_the_targets_were_drawn_at(truth, dtype):
    torch.manual_seed(0)
    logits = (torch.randn(6000, V) * 2).to(dtype).index_fill(1, torch.tensor(3), -math.inf)
    targets = torch.multinomial((logits.double() / truth).softmax(1), 1)[:, 0]
    targets[::9] = -100
    fit = T.fit_temperature(logits.to(DEVICE), targets)
    assert fit.temperature == pytest.approx(truth, rel=0.06)
    assert fit.error_after < 0.03 < 0.1 < fit.error_before
    losses = [
        torch.nn.functional.cross_entropy(logits.double() / (fit.temperature * f), targets)
        for f in (0.999, 1, 1.001)
    ]
    assert losses[0] > losses[1] < losses[2]
    close(fit.perplexity_after, losses[1].exp().item())


@seeded
@given(rows(), st.none() | st.sets(st.integers(0, V - 1)), st.none() | sizes, sizes)
@example(TIED, None, 2, 1)
def test_sparse_vectors(logits, allowed, top_n, k):
    pooled = [max(column) for column in zip(*logits.tolist(), strict=True)]
    ids = [i for i in ranked(pooled) if pooled[i] > 0 and (allowed is None or i in allowed)][:top_n]
    weights = [math.log1p(pooled[i]) for i in ids]
    only_pooled = Logits(vocab_size=V, pooled=logits.amax(0))
    for source in (logits, only_pooled, result(logits, dense=True)):
        vector = T.sparse_vector(source, allowed, top_n)
        assert vector.ids.tolist() == ids
        close(vector.weights, weights)
    impacts = T.sparse_vector(logits, allowed, top_n, scale=10)
    assert impacts.weights.tolist() == [round(10 * w) for w in weights if round(10 * w)]

    def suffices(row):
        """Tokens that the row omits rank after its last, and so must miss the vector."""
        last = ranked(row)[k - 1]
        seen = {
            i
            for other in logits.tolist()
            for i in ranked(other)[:k]
            if (-other[i], i) <= (-row[last], last) and (allowed is None or i in allowed)
        }
        return row[last] <= 0 or len(seen) >= (top_n or math.inf)

    top = result(logits, top_k=k)
    if cause := refusal("sparse_vector", logits, k, suffices):
        assert allowed is not None or top_n is None or top_n > k
        with pytest.raises(ValueError, match=cause):
            T.sparse_vector(top, allowed, top_n)
    else:
        vector = T.sparse_vector(top, allowed, top_n)
        assert vector.ids.tolist() == ids
        close(vector.weights, weights)


def test_a_tie_that_rounding_makes_does_not_refuse_a_vector_within_the_top_k():
    top = result(torch.tensor([[0, 3, 3.001, 1]]), torch.tensor([0]), top_k=2, dtype="bfloat16")
    assert T.sparse_vector(top, top_n=2).ids.tolist() == [1, 2]


def test_a_row_with_nothing_allowed_has_no_probability_and_no_draws():
    logits = torch.full((1, V), -math.inf, device=DEVICE)
    for logprobs in (
        T.log_softmax(logits),
        T.top_k(logits, 2),
        T.top_p(logits, 0.5),
        T.min_p(logits, 0.5),
    ):
        assert logprobs.isneginf().all()
    assert result(logits, sample=2).sample_ids.tolist() == [[-100, -100]]


@pytest.mark.parametrize("vocab", [1, 2, 7, 1025])
def test_draws_reach_every_allowed_token_and_no_other(vocab):
    logits = torch.zeros(2, vocab, device=DEVICE)
    logits[1, :-1] = -math.inf
    ids = view_of(logits, None, View(sample=30_000, seed=0)).sample_ids
    assert ids[0].unique().tolist() == list(range(vocab))
    assert ids[1].unique().tolist() == [vocab - 1]


def test_rounding_changes_few_draws():
    torch.manual_seed(0)
    logits = torch.randn(4, 50_000) * 2
    pair = (logits, logits + 1e-3 * torch.randn_like(logits))
    first, second = (view_of(each, None, View(sample=1000, seed=0)).sample_ids for each in pair)
    assert (first != second).float().mean() < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda top: T.softmax(top, 2), "logsumexp is for temperature 1"),
        (lambda top: T.perplexity(top, temperature=2), "logsumexp is for temperature 1"),
        (lambda top: T.top_k(top, 3), r"top_k\(3\) reaches beyond the top 2 logits in 3 of 3 rows"),
        (lambda top: T.top_p(top, 0.999), "reaches beyond"),
        (lambda top: T.mask(top, drop=[0]), "reaches beyond"),
        (lambda top: T.kl_divergence(top, top), "kl_lower_bound"),
        (lambda top: T.temper_to_entropy(top, 1), "reaches beyond"),
        (lambda top: T.fit_temperature(top), "reaches beyond"),
        (lambda top: T.sparse_vector(top), "reaches beyond"),
        (lambda top: T.mask(top, keep=[V]), "keep must be token ids from 0 to 11, not 12"),
        (lambda top: T.kl_divergence(top, top[1:]), r"p has shape \[3, 12\], but q has \[2, 12\]"),
        (lambda top: T.distillation_loss(torch.zeros(4, V), top), "student's logits have shape"),
        (lambda top: T.perplexity(top.top_logits), "Pass target_ids"),
        (lambda top: T.softmax(Logits(vocab_size=V, hidden=torch.ones(1, 2))), "with Head"),
    ],
)
def test_what_cannot_be_exact_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(result(torch.arange(3.0 * V).view(3, V) / 9, top_k=2))


def test_gathered_logits_give_a_distribution_over_their_ids_that_can_be_calibrated():
    generator, ids = torch.Generator().manual_seed(0), [7, 2, 9]
    logits = torch.randn(4000, V, generator=generator) * 3
    columns = torch.multinomial((logits[:, ids] / 2).softmax(1), 1, generator=generator)[:, 0]
    rows, answers = result(logits, gather=ids), torch.tensor(ids)[columns]
    torch.testing.assert_close(T.softmax(rows, 2), (logits[:, ids] / 2).softmax(1))
    fit = T.fit_temperature(rows, answers, ids=ids)
    assert fit.temperature == pytest.approx(2, rel=0.05)
    assert fit.error_after == T.calibration_error(rows, answers, fit.temperature, ids=ids) < 0.03
    with pytest.raises(ValueError, match="Pass the ids of gather as ids"):
        T.fit_temperature(rows, columns)
    with pytest.raises(ValueError, match="must be among the gathered ids"):
        T.fit_temperature(rows, columns, ids=ids)


@pytest.mark.parametrize(("targets", "cause"), [([0, 1], "separable"), ([1, 0], "than chance")])
def test_no_temperature_is_fitted_where_none_is_the_best(targets, cause):
    with pytest.raises(ValueError, match=cause):
        T.fit_temperature(torch.tensor([[2.0, 0], [0, 1]]), targets)


def test_a_tensor_is_a_dense_teacher():
    student, teacher = torch.randn(2, 2, 3, V, generator=torch.Generator().manual_seed(0))
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    want = (log_p.exp() * (log_p - log_q)).sum(-1)
    torch.testing.assert_close(T.distillation_loss(student, teacher, reduction="none"), want)
    torch.testing.assert_close(T.distillation_loss(student[0], teacher[0]), want[0].mean())
