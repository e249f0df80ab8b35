import pytest
from running import SMOKE

import cnn_lab
from cnn_lab.monitor.health import Evidence, diagnose
from cnn_lab.runs.measurements import Measurement
from cnn_lab.runs.result import Health

LONG = [*SMOKE, "data.images=1100", "trainer.max_steps=480", "trainer.precision=fp32"]
SIGMOIDS = (
    "model.blocks=[{type:max_pool,kernel:4},"
    "{type:repeat,times:14,blocks:[{name:deep,type:dense,units:16,activation:sigmoid}]},"
    "{type:dense}]"
)


@pytest.mark.parametrize(
    ("sabotage", "kind", "block"),
    [
        ("optimizer.lr=0.3", "dead_units", "local3"),
        ("model.blocks.conv2.init.bias=-30", "dead_units", "conv2"),
        ("optimizer.weight_decay=10", "vanishing_weights", "local3"),
        (SIGMOIDS, "vanishing_gradients", "deep.1"),
        ("optimizer.lr=1e-9", "not_learning", None),
        ("optimizer.lr=1e30", "diverged", "conv2"),
    ],
)
def test_a_sabotaged_run_is_caught_and_the_fix_helps(sabotage, kind, block):
    broken = cnn_lab.train(*LONG, sabotage, "health.stop=true").result
    assert broken.health.verdict == "broken"
    assert broken.status in ("failed", "diverged")
    assert broken.steps < 480
    finding = next(f for f in broken.health.findings if (f.kind, f.block) == (kind, block))
    mended = cnn_lab.train(*LONG, sabotage, *finding.fix.split()).result
    assert mended.health.verdict != "broken"
    assert mended.val["accuracy"] > 15


def test_a_sound_run_is_healthy():
    assert cnn_lab.train(*LONG).result.health.verdict == "healthy"


def test_a_run_too_short_to_judge_is_not_broken():
    health = cnn_lab.train(*SMOKE, "optimizer.lr=1e-9", "trainer.max_epochs=2").result.health
    assert health.verdict == "warning"


def test_a_small_set_that_is_not_learnt_gets_a_warning():
    health = cnn_lab.train(*SMOKE, "optimizer.lr=1e-9", "data.images=110").result.health
    assert health.verdict == "warning"
    assert [(f.kind, f.fix) for f in health.findings] == [("not_learning", "optimizer.lr=0.001")]


def test_overfitting_is_a_warning():
    health = cnn_lab.train(
        *SMOKE, "trainer.max_epochs=30", "data.images=110", "data.val_fraction=0.5"
    ).result.health
    assert (health.verdict, [f.kind for f in health.findings]) == ("warning", ["overfitting"])
    assert "points higher in training" in health.findings[0].evidence
    assert health.findings[0].fix == "augment=flip_shift trainer.max_epochs=90"


@pytest.mark.parametrize(
    ("train", "last_loss", "val_images", "verdict"),
    [
        (93, 1.2, 5000, "warning"),
        (93, 0.9, 5000, "healthy"),  # the loss has hardly risen
        (83, 1.2, 5000, "healthy"),  # training hardly leads
        (93, 1.2, 50, "healthy"),  # on so few images, that lead may be chance
    ],
)
def test_overfitting_needs_a_risen_loss_and_a_clear_lead(train, last_loss, val_images, verdict):
    scores = {"train/accuracy": train, "val/accuracy": 73}
    rows = [
        {"step": 700 * epoch, "epoch": epoch, "val/loss": loss, **scores}
        for epoch, loss in enumerate([1.1, 0.8, last_loss], 1)
    ]
    evidence = Evidence(
        cnn_lab.configure(),
        dict.fromkeys(scores, 10),
        {"train": 45000, "val": val_images},
        rows,
        [Measurement(step=2100, blocks={})],
    )
    assert Health.of(diagnose(evidence)).verdict == verdict
