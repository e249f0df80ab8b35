import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, f1_score

from cnn_lab import UserError, configure
from cnn_lab.task import make_task
from cnn_lab.task.losses import Loss
from cnn_lab.training.optimizers import orthogonalise
from cnn_lab.training.schedules import rate_factor

LOSSES = {"sparse_softmax": 2.3026, "softmax": 2.3026, "sigmoid": 0.6931, "weighted": 0.8318}


def make(*words, counts=(1,) * 10, multi_label=False):
    loss = Loss(configure(*words).loss, make_task("abcdefghij"[: len(counts)], multi_label))
    loss.fit(np.array(counts), sum(counts))
    return loss


@pytest.mark.parametrize(("name", "expected"), LOSSES.items())
def test_ten_zero_logits(name, expected):
    value = make(f"loss={name}")(torch.zeros(4, 10), torch.arange(4))
    assert value.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_a_mixed_label_gives_the_mix_of_the_losses(name):
    torch.manual_seed(0)
    loss, logits = make(f"loss={name}", "loss.label_smoothing=0.1"), torch.randn(8, 10)
    first, second = torch.randint(10, (2, 8))
    mixed = 0.3 * F.one_hot(first, 10) + 0.7 * F.one_hot(second, 10)
    expected = 0.3 * loss(logits, first) + 0.7 * loss(logits, second)
    torch.testing.assert_close(loss(logits, mixed), expected)


def test_balanced_weights_make_each_class_count_alike():
    logits, labels = torch.tensor([[2.0, 0]] * 4), torch.tensor([0, 0, 0, 1])
    balanced = make("loss.class_weights=balanced", counts=(3, 1))(logits, labels)
    torch.testing.assert_close(balanced, F.cross_entropy(logits[2:], labels[2:]))


@pytest.mark.parametrize(
    ("given", "expected"), [("balanced", [0.25, 4]), ("[2,5]", [2, 5]), ("{b:5}", [1, 5])]
)
def test_pos_weight_per_class(given, expected):
    loss = make("loss=weighted", f"loss.pos_weight={given}", counts=(8, 2))
    assert loss.pos_weight.tolist() == expected


def test_losses_that_do_not_fit_the_data_are_refused():
    with pytest.raises(UserError, match="loss=sigmoid"):
        make("loss=softmax", multi_label=True)
    with pytest.raises(UserError, match="2 values for 10 classes"):
        make("loss=weighted", "loss.pos_weight=[1,2]")


def test_a_dead_network_does_not_score_by_ties():
    assert make().score(torch.zeros(10, 10), torch.arange(10))["accuracy"] == 10


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_scores_agree_with_scikit_learn(seed):
    torch.manual_seed(seed)
    labels = (torch.rand(300, 10) < torch.linspace(0.05, 0.6, 10)).byte()
    logits = (10 * torch.randn(300, 10) + 15 * labels).round()  # ties, and saturated chances
    scores = make("loss=sigmoid", multi_label=True).score(logits, labels)
    assert scores["map"] == pytest.approx(100 * average_precision_score(labels, logits), abs=0.01)
    assert scores["f1"] == pytest.approx(100 * f1_score(labels, logits > 0, average="macro"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("schedule.warmup_steps=10", {0: 0.1, 9: 1, 99: 1}),
        ("schedule=cosine", {0: 1, 50: 0.5, 100: 0}),
        ("schedule=linear schedule.final=0.2 schedule.warmup_steps=20", {20: 1, 60: 0.6}),
        ("schedule=one_cycle", {0: 0.04, 30: 1, 65: 0.5}),
        ("schedule=step", {49: 1, 50: 0.1, 75: 0.01}),
    ],
)
def test_schedules(words, expected):
    schedule = configure(*words.split()).schedule
    assert {step: rate_factor(schedule, step, 100) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_evens_out_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape) * 1e-4))
    assert values.min() > 0.6
    assert values.max() < 1.3
