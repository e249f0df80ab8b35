import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from photos import TRANSFORMER, draw_photos, scene
from PIL import ImageDraw
from running import cli, pasted, weights

import cnn_lab

WORDS = ["experiment=finetune", "data=demo", "data.images=110", "model.image_size=64"]


@pytest.mark.download
def test_a_frozen_backbone_keeps_timms_weights_and_opens_without_the_hub():
    run = cnn_lab.train(*WORDS, "model.blocks.backbone.lr_scale=0", "trainer.max_epochs=2")
    stored = weights(run.best_checkpoint)
    for key, value in (
        timm.create_model("resnet18.a1_in1k", True, num_classes=0).state_dict().items()
    ):
        assert torch.equal(stored[f"network.blocks.backbone.module.{key}"], value), key
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    assert f"{run.result.val['accuracy']:.2f}%" in cli("eval", run.path, env=offline).stdout
    assert "huggingface.co" in cli(*WORDS, env=offline, status=2).stderr


def test_an_unknown_backbone_is_refused_with_the_nearest_name():
    with pytest.raises(cnn_lab.UserError, match="Did you mean resnet18"):
        cnn_lab.train(*WORDS, "model.blocks.backbone.model=resnet18x")


def test_a_fine_tuned_run_resumes_exactly():
    words = [
        *WORDS,
        "model.blocks.backbone.download=false",
        "schedule=constant",
        "trainer.threads=1",
    ]
    run = cnn_lab.train(*words, "trainer.max_steps=1")
    cli("resume", run.path, "trainer.max_steps=3")
    whole = cnn_lab.train(*words, "trainer.max_steps=3")
    torch.testing.assert_close(
        weights(run.last_checkpoint), weights(whole.last_checkpoint), rtol=0, atol=0
    )


def test_offline_the_message_leads_to_a_local_copy():
    words = ["learn", draw_photos("photos", {"red": 5, "blue": 5}), *TRANSFORMER[:2]]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    assert "model.blocks.backbone.weights=FILE" in cli(*words, env=offline, status=2).stderr
    published = timm.create_model("test_vit").state_dict()
    safetensors.torch.save_file(published, "my (1).safetensors")
    local = "model.blocks.backbone.weights=my (1).safetensors"
    cli(*words, local, "hydra.run.dir=run", env=offline)
    stored = weights("run/checkpoints/best.ckpt")
    assert torch.equal(stored["network.blocks.backbone.module.cls_token"], published["cls_token"])
    Path("my (1).safetensors").write_text("<html>Sign in</html>")
    assert "cannot load the weights" in cli(*words, local, env=offline, status=2).stderr


def test_weak_features_lead_to_a_command_that_fine_tunes():
    run = cnn_lab.learn(draw_photos("my photos", {"a": 30, "b": 30}), *TRANSFORMER)
    (finding,) = (each for each in run.result.health.findings if each.kind == "weak_features")
    _, *words = pasted(finding.command)
    tuned = cnn_lab.train(*words, "trainer.max_steps=2")
    key = "network.blocks.backbone.module.cls_token"
    change = (weights(tuned.last_checkpoint)[key] - weights(run.last_checkpoint)[key]).abs().max()
    assert 0 < change < 1e-3
    # It starts from a head that never saw its validation images.
    unseen = {row.path for row in run.read_split() if row.fold == 0}
    assert {row.path for row in tuned.read_split() if row.split == "val"} == unseen


@pytest.mark.download
def test_learn_tells_mirror_images_apart():
    rng = np.random.default_rng(0)
    for label, sign in (("left", -1), ("right", 1)):
        Path("arrows", label).mkdir(parents=True)
        for number in range(30):
            image, (x, y) = scene(rng, side=64), rng.integers(22, 42, 2)
            corners = [(x + 16 * sign, y), (x - 16 * sign, y - 12), (x - 16 * sign, y + 12)]
            ImageDraw.Draw(image).polygon(corners, fill="black")
            image.save(f"arrows/{label}/{number}.png")
    # A flip anywhere would leave 50%. Cluttered backgrounds and so few images cost some points.
    assert cnn_lab.learn("arrows").result.val["accuracy"] >= 75
