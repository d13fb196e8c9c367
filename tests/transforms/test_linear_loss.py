"""The chunked loss against the plain one, which test_divergences.py compares with float64."""

import weakref

import pytest
import torch
from support.views import view_of
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_logits import Head, Logits, View
from vllm_logits import transforms as T

ROWS, VOCAB = 530, 9000  # This makes three chunks, each of two pieces.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def teacher_of(kind):
    """Returns the arguments of the chunked loss, and those of the plain one."""
    head, hidden = Head(torch.randn(VOCAB, 12), soft_cap=20.0), torch.randn(ROWS, 12)
    logits, targets = head(hidden), torch.randint(VOCAB, (ROWS,))
    if kind == "hidden":
        rows = Logits(vocab_size=VOCAB, temperature=1.5, hidden=hidden, head_id=head.id)
        dense = Logits(vocab_size=VOCAB, temperature=1.5, dense=logits)
        return {"teacher": rows, "teacher_head": head.to(DEVICE)}, {"teacher": dense}
    if kind == "hidden tensor":
        return {"teacher": hidden, "teacher_head": head}, {"teacher": logits}
    if kind == "tensor":
        return [{"teacher": logits}] * 2
    ids = {"gather": torch.tensor([3, 9, 4]), "gather by row": logits.topk(5).indices}.get(kind)
    views = {"dense": {"dense": True}, "top_k": {"top_k": 9}, "sample": {"sample": 9, "seed": 0}}
    view = View(temperature=1.5, **views.get(kind, {"gather": ids}))
    return [{"teacher": view_of(logits, targets, view), "ids": ids}] * 2


KINDS = ["hidden", "hidden tensor", "tensor", "dense", "top_k", "gather", "gather by row"]


@pytest.mark.parametrize(
    ("kind", "beta"), [("sample", 0), *((kind, beta) for kind in KINDS for beta in (0, 0.3, 1))]
)
def test_the_loss_and_its_gradients_equal_the_plain_ones(kind, beta):
    chunked, plain = teacher_of(kind)
    linear = torch.nn.Linear(8, VOCAB, device=DEVICE)
    hidden = torch.randn(ROWS, 8, device=DEVICE, requires_grad=True)
    weights = torch.rand(ROWS, device=DEVICE) / ROWS

    def head(states):
        return 30 * (linear(states) / 10).tanh()

    def with_gradients(losses):
        return losses, *torch.autograd.grad(losses @ weights, [hidden, *linear.parameters()])

    options = {"beta": beta, "reduction": "none"}
    got = with_gradients(T.linear_distillation_loss(hidden, head, **chunked, **options))
    want = with_gradients(T.distillation_loss(head(hidden), **plain, **options))
    for actual, expected in zip(got, want, strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_reductions_batches_and_no_rows():
    head, hidden, teacher = torch.nn.Linear(4, 7), torch.randn(2, 300, 4), torch.randn(2, 300, 7)
    for reduction in ("mean", "sum", "none"):
        want = T.distillation_loss(head(hidden), teacher, reduction=reduction)
        with torch.no_grad():
            got = T.linear_distillation_loss(hidden, head, teacher, reduction=reduction)
        torch.testing.assert_close(got, want)
    assert T.linear_distillation_loss(hidden[0, :0], head, teacher[0, :0], reduction="sum") == 0


def test_both_passes_see_the_same_dropout_and_autocast():
    head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 50))
    hidden, teacher = torch.randn(40, 8, requires_grad=True), torch.randn(40, 6)
    logits = (teacher_head := Head(torch.randn(50, 6)))(teacher)
    gradients = []
    for loss in (
        lambda: T.linear_distillation_loss(hidden, head, teacher, teacher_head),
        lambda: T.distillation_loss(head(hidden), logits),
    ):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            value = loss()
        gradients.append((value, torch.autograd.grad(value, [hidden, *head.parameters()])))
    torch.testing.assert_close(*gradients)


class LiveBytes(TorchDispatchMode):
    """Tracks the peak size of the storages that operations return and that are still alive."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def test_memory_does_not_grow_with_the_rows():
    linear, head, peaks = torch.nn.Linear(4, 4000), Head(torch.randn(4000, 4)), []
    for rows in (512, 4096):
        hidden, teacher = torch.randn(2, rows, 4)
        with LiveBytes() as memory:
            T.linear_distillation_loss(hidden, lambda x: linear(x).tanh(), teacher, head).backward()
        peaks.append(memory.peak)
    assert 256 * 4000 * 4 < peaks[1] < 1.02 * peaks[0]


def test_bad_arguments_are_named():
    head, other, linear = Head(torch.randn(7, 3)), Head(torch.randn(7, 3)), torch.nn.Linear(4, 7)
    rows = Logits(vocab_size=7, hidden=torch.randn(5, 3), head_id=head.id)
    good = {"student_hidden": torch.randn(5, 4), "student_head": linear, "teacher": rows}
    for change, message in [
        ({"teacher_head": None}, "only hidden states.*Pass its Head as teacher_head"),
        ({"teacher_head": other}, "from another model"),
        ({"teacher_head": other, "teacher": rows.hidden}, "from another model"),
        ({"student_hidden": torch.randn(6, 4)}, r"shape \[6, 4\], but the teacher has \[5\] rows"),
        ({"student_head": linear.weight}, "student_head must be a function"),
        ({"ids": [[1]] * 6}, "one for each of the 5 rows"),
        ({"beta": 2}, "beta must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            T.linear_distillation_loss(**good | {"teacher_head": head} | change)
