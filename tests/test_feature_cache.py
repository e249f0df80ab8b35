"""The output of frozen first blocks is computed once, and training on it changes nothing."""

import re

import numpy as np
import pytest
import torch
from photos import FROZEN, TRANSFORMER, draw_photos
from PIL import Image
from running import weights

import cnn_lab
from cnn_lab.data import feature_cache
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.inference import frozen
from cnn_lab.network import Network

DEEP = "model.blocks=[{type:conv,channels:32,batch_norm:true,lr_scale:0},{type:max_pool},"
DEEP += "{type:conv,channels:32,lr_scale:0},{type:conv,channels:16},{type:dropout},{type:dense}]"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "features"


@pytest.fixture
def computed(home, capsys):
    draw_photos("photos", {"red": 15, "blue": 15})

    def train(*words):
        cnn_lab.train("data=folder", "data.root=photos", *FROZEN, "trainer.max_epochs=1", *words)
        return int(re.search(r"Features: (\d+) computed", capsys.readouterr().out)[1])

    return train


def test_only_new_pixels_and_new_weights_are_computed(computed):
    assert computed() == 30
    assert computed("loss=sigmoid", "optimizer.lr=0.1", "data.split_seed=1") == 0
    draw_photos("photos", {"red": 10}, seed=1)
    assert computed() == 10
    assert computed("augment=flip") == 40
    for change in ("seed=1", "model.normalize=none", "model.blocks.conv1.activation=gelu"):
        assert computed(change) == 40, change


def test_damage_is_computed_again(computed, home):
    computed()
    (file,) = home.glob("*.features")
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content[:-5])
    assert computed() == 2
    assert computed() == 0


def fill(name, numbers, compute=lambda batch: batch + 1):
    outputs = np.zeros((len(numbers), 25), np.float32)
    images = zip(np.float32(numbers)[:, None], outputs, strict=True)
    count = feature_cache.fill_from_cache(name, images, len(numbers), 100, compute, batch_size=4)
    assert outputs[:, 0].tolist() == [number + 1 for number in numbers]
    return count


def test_an_interrupted_pass_continues(home):
    def stop_at_eight(batch):
        if 8 in batch:
            raise KeyboardInterrupt
        return batch + 1

    with pytest.raises(KeyboardInterrupt):
        fill("a", range(20), stop_at_eight)
    assert fill("a", range(20)) == 12


def test_the_cache_is_bounded_and_keeps_what_was_used_last(home, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 5000)
    for number in range(12):
        fill(f"other{number}", range(10))
        assert fill("favourite", range(10)) == (0 if number else 10)
        assert sum(file.stat().st_size for file in home.glob("*.features")) <= 5200
    for start in range(0, 200, 10):
        fill("growing", range(start, start + 10))
    assert (home / "growing.features").stat().st_size <= 6200


@pytest.mark.parametrize(
    "words", [[], ["augment=flip", "trainer.tta=flip_shift", "trainer.ema=0.9"]]
)
def test_cached_training_equals_plain_training(words, monkeypatch):
    draw_photos("photos", {"red": 20, "blue": 20})
    words = ["data=folder", "data.root=photos", *FROZEN, DEEP, "data.batch_size=8", *words]
    words += ["trainer.max_epochs=2", "trainer.precision=fp32", "trainer.fast_kernels=false"]
    cached = cnn_lab.train(*words, "optimizer=sgd")
    monkeypatch.setattr(frozen, "MIN_MULTIPLICATIONS", 10**9)
    plain = cnn_lab.train(*words, "optimizer=sgd")
    assert (cached.result.cached_blocks, plain.result.cached_blocks) == (3, 0)
    torch.testing.assert_close(weights(cached.last_checkpoint), weights(plain.last_checkpoint))
    assert cached.result.val["loss"] == pytest.approx(plain.result.val["loss"], abs=1e-5)


def test_the_fast_path_takes_any_slice_of_the_blocks():
    network = Network(cnn_lab.configure(*FROZEN, DEEP, "model.image_size=48").model, 3).eval()
    images = torch.randint(256, (5, 48, 48, 3), dtype=torch.uint8)
    network.initialise(images)
    for cut in range(1, 6):
        features = accelerate(network, stop=cut).forward(images)
        torch.testing.assert_close(features, network(images, stop=cut), atol=1e-4, rtol=1e-4)
        logits = accelerate(network, start=cut).forward(features)
        torch.testing.assert_close(logits, network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("contrast", [1, 0.01])
def test_features_stay_in_fp32_where_rounding_would_hide_the_images(contrast, capsys):
    for file in draw_photos("photos", {"red": 15, "blue": 15}).glob("*/*"):
        Image.open(file).point(lambda value: 200 + contrast * (value - 200)).save(file)
    words = ["model=frozen", "data=folder", "data.root=photos", *TRANSFORMER]
    run = cnn_lab.train(*words, "trainer.precision=bf16", "trainer.max_epochs=1")
    assert run.result.exact_features == (contrast < 1) == ("in fp32" in capsys.readouterr().out)
    if run.result.exact_features:
        model, pixels = cnn_lab.load(run.path), np.array(Image.open(file))[None]
        expected = model.network.features(model.tensor(pixels)).cpu()
        torch.testing.assert_close(model.outputs(pixels)[1], expected, atol=1e-4, rtol=0)
