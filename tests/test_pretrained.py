import os

import pytest
import timm
import torch
from running import cli, weights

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
