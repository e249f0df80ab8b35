import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from running import (
    SMOKE,
    assert_same_weights,
    cli,
    logged_step,
    not_on_windows,
    pasted,
    start,
    tagged_steps,
    wait_until,
    weights,
)

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings.compose import Composer
from cnn_lab.training.resume import resume

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
EVERYTHING = [
    *SMOKE,
    "model.blocks=[{type:conv,channels:8,batch_norm:true},{type:max_pool},{type:dropout},{type:dense}]",
    "augment=strong",
    "augment.mixup=0.2",
    "schedule=one_cycle",
    "trainer.ema=0.99",
    "trainer.accumulate_grad_batches=2",
    "trainer.log_every_n_steps=7",
    "data.batch_size=4",
    "trainer.max_epochs=12",
    "trainer.checkpoint_seconds=0.05",
]


def go_on(run, *words, trust_code=False):
    resume(run, words, Composer(), trust_code)
    return run.result


@not_on_windows("it has no SIGTERM; test_platforms.py presses Ctrl-C there")
def test_a_run_stopped_again_and_again_ends_as_one_left_alone():
    cli(*EVERYTHING, "hydra.run.dir=alone")
    alone, run = RunFolder("alone"), RunFolder("stopped here")
    words = [*EVERYTHING, f"hydra.run.dir={run.path}"]
    moments = [
        (signal.SIGKILL, 7),
        (signal.SIGINT, 42),
        (signal.SIGTERM, 99),
        (signal.SIGKILL, 165),
        (signal.SIGTERM, 210),
        (signal.SIGINT, 264),
    ]
    for number, step in moments:
        process = start(*words)
        wait_until(lambda step=step: logged_step(run) >= step, process)
        process.send_signal(number)
        printed = process.communicate()[0]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number, printed
            assert "cnn-lab resume 'stopped here'" in printed
            assert run.result.status == "interrupted"
            assert run.result.steps >= logged_step(run)
        words = ["resume", run.path]
    cli(*words)

    assert_same_weights(alone.last_checkpoint, run.last_checkpoint)
    assert_same_weights(alone.best_checkpoint, run.best_checkpoint)
    assert (run.result.val, run.result.best_epoch) == (alone.result.val, alone.result.best_epoch)
    assert run.metrics_file.read_text() == alone.metrics_file.read_text()
    assert run.blocks_file.read_text() == alone.blocks_file.read_text()
    assert tagged_steps(run) == tagged_steps(alone)
    assert len(run.result.resumes) == len(moments)


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_extending_from_the_middle_of_an_epoch_equals_a_longer_run(optimizer):
    run = cnn_lab.train(*SMOKE, f"optimizer={optimizer}", "trainer.max_steps=20")
    assert go_on(run, "trainer.max_epochs=3").steps == 51
    whole = cnn_lab.train(*SMOKE, f"optimizer={optimizer}")
    assert_same_weights(run.last_checkpoint, whole.last_checkpoint)
    assert run.read_settings().trainer.max_steps is None


def test_a_multi_label_run_resumes_exactly():
    words = [*SMOKE, "data.multi_label=true", "loss=weighted", "loss.pos_weight=balanced"]
    run, whole = cnn_lab.train(*words, "trainer.max_steps=20"), cnn_lab.train(*words)
    assert go_on(run, "trainer.max_epochs=3").val == whole.result.val
    assert_same_weights(run.last_checkpoint, whole.last_checkpoint)


def test_a_new_rate_takes_effect_and_the_best_is_remembered():
    run = cnn_lab.train(*SMOKE)
    before = run.result
    after = go_on(run, "trainer.max_epochs=5", "optimizer.lr=3")
    assert run.read_metrics()[-1]["learning_rate"] == 3
    assert (after.best_epoch, after.val) == (before.best_epoch, before.val)
    assert after.resumes[0].overrides == ["trainer.max_epochs=5", "optimizer.lr=3"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.blocks.conv1.channels=4", r"conv1.channels cannot change.*model.init_from="),
        ("optimizer=sgd", "optimizer.type cannot change"),
        ("seed=1", "seed cannot change"),
        ("trainer.max_epochs=9", r"schedule=cosine.*model.init_from="),
        ("trainer.max_steps=1", "more than the new limit"),
    ],
)
def test_changes_that_cannot_apply_are_refused(change, message):
    run = cnn_lab.train(*SMOKE, "schedule=cosine", "trainer.max_steps=3")
    before = run.config_file.read_text(), run.result
    with pytest.raises(cnn_lab.UserError, match=message):
        go_on(run, change)
    assert (run.config_file.read_text(), run.result) == before


def test_init_from_keeps_the_body_and_renews_the_last_block_for_other_classes():
    source = cnn_lab.train(*SMOKE)
    frozen = [*SMOKE, f"model.init_from={source.path}", "optimizer.lr=1e-30", "trainer.max_steps=1"]
    assert cnn_lab.train(*frozen).result.val["loss"] == pytest.approx(source.result.val["loss"])
    other = weights(cnn_lab.train(*frozen, "data.multi_label=true", "loss=sigmoid").last_checkpoint)
    kept = {
        k: v.shape == other[k].shape and torch.allclose(v, other[k])
        for k, v in weights(source.best_checkpoint).items()
    }
    assert kept["network.blocks.local3.weight"]
    assert not kept["network.blocks.logits.weight"]
    with pytest.raises(cnn_lab.UserError, match=r"conv1\.weight"):
        cnn_lab.train(*frozen, "model.blocks.conv1.channels=4")


def test_two_processes_cannot_train_in_one_folder():
    run = cnn_lab.train(*SMOKE, "trainer.max_steps=1")
    with claims.locked(run.path):
        assert "Another process" in cli("resume", run.path, "trainer.max_steps=2", status=2).stderr


@not_on_windows("it cannot limit the size of a file")
def test_a_full_disk_leaves_the_previous_checkpoint_whole():
    import resource

    run = cnn_lab.train(*SMOKE, "trainer.max_epochs=1")
    before = run.last_checkpoint.read_bytes()
    limit = (len(before) - 1000,) * 2
    printed = cli(
        *("resume", run.path, "trainer.max_epochs=3"),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    ).stdout
    assert "checkpoint of step 17 is whole" in printed
    assert run.last_checkpoint.read_bytes() == before
    assert sorted(file.name for file in run.last_checkpoint.parent.iterdir()) == [
        "best.ckpt",
        "last.ckpt",
    ]
    assert go_on(run).status == "finished"
    assert_same_weights(run.last_checkpoint, cnn_lab.train(*SMOKE).last_checkpoint)


class Touch:
    def __reduce__(self):
        return Path("touched").touch, ()


def test_opening_a_run_executes_nothing_from_it(monkeypatch):
    Path("my_layers.py").write_text(
        "import torch\n"
        "class Mix(torch.nn.Conv2d):\n"
        "    def __init__(self, in_channels, width): super().__init__(in_channels, width, 1)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = "model.blocks=[{type:module,path:my_layers.Mix,args:{width:2}},{type:dense}]"
    run = cnn_lab.train(*SMOKE, blocks, "trainer.max_steps=2")
    for opener in (cnn_lab.load, go_on):
        with pytest.raises(cnn_lab.UserError, match=r"my_layers\.Mix.*--trust-code"):
            opener(run)
    with pytest.raises(cnn_lab.UserError, match=r"my_layers\.Mix"):
        cnn_lab.Classifier.load_from_checkpoint(run.best_checkpoint, weights_only=True)
    assert go_on(run, "trainer.max_steps=4", trust_code=True).steps == 4

    torch.save({"state_dict": Touch()}, run.best_checkpoint)
    with pytest.raises(cnn_lab.UserError, match="more than weights"):
        cnn_lab.load(run, trust_code=True)
    run.last_checkpoint.unlink()
    with pytest.raises(cnn_lab.UserError, match=r"cnn-lab repeat .* --trust-code"):
        cnn_lab.load(run, trust_code=True)
    config = run.config_file.read_text()
    for extra in ("hydra: {callbacks: {a: {_target_: os.getcwd}}}", "seed: ${oc.env:SEED,1}"):
        run.config_file.write_text(f"{config}{extra}\n")
        with pytest.raises(cnn_lab.UserError, match="cannot be read"):
            run.read_settings(trust_code=True)
    assert not Path("touched").exists()


def test_a_format_1_run_loads_and_resumes():
    """Never regenerate this fixture: users have folders like it."""
    shutil.copytree(FIXTURE, "moved")
    run, images = RunFolder("moved/run"), Path("moved/images").absolute()
    expected = json.loads(Path("moved/predictions.json").read_text())
    found = cnn_lab.load(run).predict([images / path for path in expected])
    assert [p.label for p in found] == [label for label, _ in expected.values()]
    assert [p.probability for p in found] == pytest.approx(
        [p for _, p in expected.values()], abs=1e-4
    )

    logged = run.read_metrics()
    result = go_on(run, f"data.root={images}", "trainer.max_epochs=3")
    assert (result.status, result.epochs) == ("finished", 3)
    assert run.read_metrics()[: len(logged)] == logged
    assert run.read_measurements()[0].step == 0


def test_a_newer_format_is_named():
    run = cnn_lab.train(*SMOKE, "trainer.max_steps=1")
    run.result_file.write_text('{"format": 2}')
    with pytest.raises(cnn_lab.UserError, match="Upgrade"):
        cnn_lab.load(run)


def test_a_run_without_its_last_checkpoint_is_not_overwritten():
    run = cnn_lab.train(*SMOKE, "trainer.max_steps=2")
    run.last_checkpoint.unlink()
    with pytest.raises(cnn_lab.UserError, match=r"model\.init_from"):
        go_on(run, "trainer.max_steps=4")
    assert run.result.status == "finished"


def test_a_diverged_run_resumes_at_a_lower_rate():
    run = cnn_lab.train(*SMOKE, "optimizer.lr=1e30", "health.stop=true")
    assert go_on(run, "optimizer.lr=0.003").status == "finished"


@pytest.mark.parametrize(
    "words", [[], ["schedule=cosine"], ["trainer.patience=1", "optimizer.lr=1e-30"]]
)
def test_a_finished_run_prints_a_command_that_trains_further(words, capsys):
    run = cnn_lab.train(*SMOKE, "data.images=44", *words)
    go_on(run)
    name, arguments = parse_arguments(pasted(capsys.readouterr().out.split("cnn-lab ")[-1]))
    assert COMMANDS[name](arguments) == 0
    assert "Epoch " in capsys.readouterr().out


def test_given_data_is_checked_against_the_changed_settings():
    images = torch.randint(256, (20, 8, 8, 3), dtype=torch.uint8).numpy()
    data = images, ["a", "b"] * 10
    run = cnn_lab.train("model=tiny", "trainer.max_steps=1", data=data)
    with pytest.raises(cnn_lab.UserError, match="torchrun"):
        cnn_lab.resume(run, "trainer.devices=2", "trainer.max_steps=2", data=data)
    assert run.result.status == "finished"
