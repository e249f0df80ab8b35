"""Training and predicting on a GPU. The tests without the mark `gpu` run on any machine."""

import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from photos import FROZEN, TRANSFORMER, draw_photos
from running import SMOKE, assert_same_weights, cli, tagged_steps
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.data import transfer
from cnn_lab.inference.export import converted
from cnn_lab.network.layers import Dropout
from cnn_lab.settings.compose import Composer
from cnn_lab.system.devices import choose_device, exact_arithmetic
from cnn_lab.system.errors import UserError
from cnn_lab.training import graphs
from cnn_lab.training.resume import resume

gpu = pytest.mark.gpu
GRAPH, EAGER = "trainer.cuda_graph=true", "trainer.cuda_graph=false"
OPTIMIZERS = ["adam", "adamw", "sgd", "muon"]
BLOCKS = "{type:conv,channels:8,batch_norm:true},{type:max_pool},{type:lrn},{type:dropout}"
# Three epochs, each of 16 full batches and a short one.
EVERYTHING = [
    *SMOKE,
    f"model.blocks=[{BLOCKS},{{name:logits,type:dense}}]",
    "augment=strong",
    "augment.mixup=0.2",
    "schedule.warmup_steps=30",
    "trainer.ema=0.99",
    "trainer.gradient_clip_val=0.5",
]
REPLAYS = 3 * 16 - graphs.EAGER_STEPS
BACKBONE = ["model=pretrained", "model.blocks.backbone.download=false", "model.image_size=32"]


class Tape(TorchDispatchMode):
    """A CUDA graph's stand-in: the same operations again, on the same memory, without Python."""

    def __init__(self, step, optimizer):
        super().__init__()
        self.calls = []
        # Recording a graph runs nothing, so what this step changes is put back.
        self.before = {}
        with self:
            step()
        for tensor, value in reversed(self.before.values()):
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        for tensor in filter(torch.is_tensor, tree_leaves(args)):
            self.before.setdefault(id(tensor), (tensor, tensor.clone()))
        results = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            self.calls.append((operation, args, kwargs or {}, tree_leaves(results)))
        return results

    @torch.no_grad()
    def __call__(self):
        for operation, args, kwargs, kept in self.calls:
            for old, new in zip(kept, tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Moody(torch.nn.Module):
    def forward(self, x):
        return x * random.uniform(0.9, 1.1)


@pytest.fixture
def replays(monkeypatch):
    """Grows by one with each replay: of a real graph, or on the CPU, of a tape."""
    done, capture = [], graphs.capture

    def counting(step, optimizer):
        on_gpu = optimizer.param_groups[0]["params"][0].is_cuda
        replay = (capture if on_gpu else Tape)(step, optimizer)
        return lambda: done.append(replay())

    monkeypatch.setattr(graphs, "capture", counting)
    return done


def train(*words):
    run = cnn_lab.train(*words, *[GRAPH] * (EAGER not in words))
    assert run.result.status == "finished", run.result.reason
    assert run.result.environment.hardware == torch.cuda.get_device_name()
    return run


def fit(words, **options):
    data = cnn_lab.ImageData(cnn_lab.configure(*words))
    classifier = cnn_lab.Classifier.for_data(data)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    with warnings.catch_warnings(action="ignore"):
        pl.Trainer(max_epochs=3, devices=1, enable_progress_bar=False, **quiet, **options).fit(
            classifier, data
        )
    return classifier


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_taped_step_gives_the_weights_of_eager_steps(optimizer, replays):
    words = [*EVERYTHING, f"optimizer={optimizer}", "trainer.fast_kernels=false"]
    eager = fit(words, accelerator="cpu")
    taped = fit(words, accelerator="cpu", strategy=graphs.GraphStrategy("cpu"))
    assert len(replays) == REPLAYS
    torch.testing.assert_close(taped.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "words",
    [
        ["loss=custom", "loss.path=torch.nn.functional.cross_entropy"],
        ["augment.path=torch.clone"],
        ["model.blocks=[{type:module,path:torch.nn.Identity},{type:dense}]"],
    ],
    ids=["loss", "augmentation", "module"],
)
def test_a_users_own_code_is_never_recorded(words):
    assert graphs.can_replay(cnn_lab.configure(*SMOKE, GRAPH))
    assert not graphs.can_replay(cnn_lab.configure(*SMOKE, GRAPH, *words))


def test_a_card_that_is_too_old_is_passed_over(monkeypatch, capsys):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "GTX 1080",
        "get_device_capability": (6, 1),
        "get_arch_list": ["sm_100", "sm_75", "compute_120"],
    }
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    assert choose_device("auto") == "cpu"
    assert "capability 6.1, and this torch needs 7.5. Using the CPU" in capsys.readouterr().err
    with pytest.raises(UserError, match="GTX 1080 is too old"):
        choose_device("gpu")
    answers["get_device_capability"] = (8, 6)
    assert choose_device("auto") == "cuda"


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "this needs 100"), ("tpu", "no device tpu. Choose auto")]
)
def test_a_model_loads_on_the_device_that_is_asked_for(device, message):
    run = cnn_lab.train(*SMOKE, "trainer.max_steps=1")
    assert cnn_lab.load(run.path, device="cpu").network.normalize.mean.is_cpu
    name, arguments = parse_arguments(["predict", str(run.path), ".", "--device", device])
    with pytest.raises(UserError, match=message):
        COMMANDS[name](arguments)


def test_the_users_arithmetic_is_put_back():
    def state():
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("high")
    try:
        with exact_arithmetic():
            assert state() == (False, "highest")
        assert state() == (True, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@gpu
@pytest.mark.parametrize(
    "words",
    [
        *([*EVERYTHING, f"optimizer={optimizer}"] for optimizer in OPTIMIZERS),
        [*EVERYTHING, "trainer.precision=fp32", "loss.class_weights=balanced"],
        [*SMOKE, "data.multi_label=true", "loss=weighted", "augment=cutmix"],
        [*SMOKE, *FROZEN, "augment=flip"],
        [*SMOKE, *BACKBONE],
        [*SMOKE, *BACKBONE, "model.blocks.backbone.model=test_vit"],
    ],
    ids=[*OPTIMIZERS, "fp32", "multi-label", "features", "resnet", "transformer"],
)
def test_a_graph_trains_as_eager_steps_do(words, replays):
    eager = train(*words, EAGER)
    assert not replays
    replayed = train(*words)
    assert len(replays) == REPLAYS
    assert_same_weights(replayed.last_checkpoint, eager.last_checkpoint)
    assert replayed.metrics_file.read_text() == eager.metrics_file.read_text()


@gpu
@pytest.mark.parametrize("steps", [20, 34], ids=["after a replay", "after a short batch"])
def test_the_summaries_see_the_latest_gradients(steps):
    words = [*EVERYTHING, f"trainer.max_steps={steps}"]
    eager, replayed = train(*words, EAGER), train(*words)
    assert replayed.read_measurements()[-1].blocks["logits"].gradients.rms > 0
    assert replayed.read_measurements() == eager.read_measurements()
    assert ("logits/gradients", steps) in tagged_steps(replayed)


@gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resumed_run_ends_as_one_left_alone(optimizer):
    words = [*EVERYTHING, f"optimizer={optimizer}"]
    run = train(*words, "trainer.max_steps=20")
    resume(run, ["trainer.max_epochs=3"], Composer(), trust_code=False)
    assert_same_weights(run.last_checkpoint, train(*words).last_checkpoint)


@gpu
def test_a_run_moves_between_the_gpu_and_the_cpu():
    run = train(*SMOKE, "trainer.max_steps=10")
    for steps, device in (20, "cpu"), (51, "cuda"):
        words = [f"trainer.max_steps={steps}", f"trainer.accelerator={device}"]
        resume(run, words, Composer(), trust_code=False)
        assert (run.result.status, run.result.steps) == ("finished", steps)
    assert run.result.val["accuracy"] > 20


@gpu
def test_streamed_data_trains_as_resident_data_does(monkeypatch):
    def array():
        return transfer.DeviceArray(np.ones(9), torch.device("cuda"))

    assert array().resident.is_cuda
    resident = train(*EVERYTHING)
    monkeypatch.setattr(transfer, "RESIDENT_SHARE", 0)
    assert array().resident is None
    assert_same_weights(train(*EVERYTHING).last_checkpoint, resident.last_checkpoint)


@gpu
@pytest.mark.parametrize("share", [0, 0.25], ids=["streamed", "resident"])
@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
def test_no_step_waits_for_the_gpu(share, replayed, monkeypatch):
    class Strict(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            torch.cuda.set_sync_debug_mode("error" if 4 < index < 15 else "default")

    monkeypatch.setattr(transfer, "RESIDENT_SHARE", share)
    strategy = graphs.GraphStrategy("cuda:0") if replayed else "auto"
    try:
        assert fit(EVERYTHING, strategy=strategy, callbacks=[Strict()]).step == 51
    finally:
        torch.cuda.set_sync_debug_mode("default")


@gpu
@pytest.mark.parametrize(
    "words",
    [
        ["trainer.accumulate_grad_batches=2"],
        ["model.blocks=[{type:module,path:test_gpu.Moody},{type:dense}]"],
        ["loss=custom", "loss.path=torch.nn.functional.cross_entropy"],
        ["augment.path=torch.clone"],
    ],
    ids=["accumulation", "own module", "own loss", "own augmentation"],
)
def test_what_a_graph_was_not_written_for_runs_eagerly(words, replays):
    assert train(*SMOKE, *words).result.epochs == 3
    assert not replays


@gpu
def test_a_step_that_cannot_be_captured_runs_eagerly(monkeypatch, replays, capsys):
    forward = Dropout.forward
    monkeypatch.setattr(Dropout, "forward", lambda self, x: forward(self, x) * bool(x.any()))
    run = train(*EVERYTHING)
    assert not replays and "Training without a CUDA graph" in capsys.readouterr().err
    eager = train(*EVERYTHING, EAGER)
    assert_same_weights(run.last_checkpoint, eager.last_checkpoint)


@gpu
def test_a_run_that_diverges_says_so():
    run = cnn_lab.train(*SMOKE, GRAPH, "optimizer=sgd", "optimizer.lr=1e12")
    assert run.result.status == "diverged"


@gpu
def test_learn_scores_as_on_the_cpu():
    photos = draw_photos("photos", {"red": 20, "green": 20, "blue": 20})
    words = [*TRANSFORMER, "trainer.precision=fp32"]
    on_cpu = cnn_lab.learn(photos, *words, "trainer.accelerator=cpu").result
    on_gpu = cnn_lab.learn(photos, *words).result
    assert on_gpu.environment.hardware == torch.cuda.get_device_name()
    assert on_gpu.val["loss"] == pytest.approx(on_cpu.val["loss"], rel=0.05)
    assert cnn_lab.learn(photos, *TRANSFORMER).result.val["accuracy"] > 80


@gpu
def test_predictions_are_those_of_the_cpu_and_of_the_export():
    run = train(*SMOKE, "model=cifar10")
    model = cnn_lab.load(run.path)
    assert model.network.normalize.mean.is_cuda
    pixels = np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8)
    expected = cnn_lab.load(run.path, device="cpu").logits(pixels)
    error = (model.logits(pixels) - expected).norm() / expected.norm()
    assert error < 1e-5  # TF32 gives about 3e-4
    assert converted(model)[1] < 1e-4


@gpu
def test_the_command_predicts_and_explains():
    run = train(*SMOKE)
    image = next(run.read_settings().data.root.glob("*/*.*"))
    (expected,) = cnn_lab.load(run.path, device="cpu").predict(image)
    printed = cli("predict", run.path, image, "--explain", "why", "--device", "cuda:0").stdout
    assert f",{expected.label}," in printed
    assert len(list(Path("why").iterdir())) == 1


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")
def test_apples_gpu_clips_repeats_its_dropout_and_explains():
    first, second = (cnn_lab.train(*EVERYTHING, "trainer.accelerator=mps") for _ in range(2))
    assert first.result.status == "finished", first.result.reason
    assert first.result.val["loss"] == pytest.approx(second.result.val["loss"], rel=1e-3)
    image = next(first.read_settings().data.root.glob("*/*.*"))
    cli("predict", first.path, image, "--explain", "why", "--device", "mps")
    assert len(list(Path("why").iterdir())) == 1
