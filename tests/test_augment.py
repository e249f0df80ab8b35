import numpy as np
import pytest
import torch
from torch.nn import functional

from cnn_lab.data.augment import CUTOUT_GREY, Draws, _positions, apply_draws, augment
from cnn_lab.settings.augment import AugmentSettings

ALL = {"flip": True, "shift": 3, "crop": 0.4, "colour": 0.3, "cutout": 0.3, "mixup": 1, "cutmix": 1}


def noise(count=64, side=9):
    return np.random.default_rng(side).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def run(images, labels=None, seed=0, epoch=0, **settings):
    rows = np.arange(len(images))
    given = torch.tensor(images), torch.tensor(rows if labels is None else labels)
    rng = np.random.default_rng(seed)
    result = augment(*given, AugmentSettings(**settings), len(images), rng, epoch)
    np.testing.assert_array_equal(given[0], images)
    assert result[0].dtype == torch.uint8 and result[0].shape == images.shape
    return result[0].numpy(), result[1].numpy()


def same(one, other):
    return (one == other).all((1, 2, 3))


def test_nothing_changes_by_default():
    assert same(run(noise())[0], noise()).all()


@pytest.mark.parametrize("flip", [True, "alternate"])
def test_about_half_are_mirrored(flip):
    images = noise()
    result, labels = run(images, flip=flip)
    mirrored = same(result, images[:, :, ::-1])
    assert (mirrored != same(result, images)).all() and 16 < mirrored.sum() < 48
    assert labels.tolist() == list(range(64))


def test_alternation_follows_the_image_not_its_place():
    images = noise()
    first = run(images, flip="alternate")[0]
    second = run(images[::-1].copy(), seed=1, epoch=1, flip="alternate")[0]
    np.testing.assert_array_equal(first, second[::-1, :, ::-1])


@pytest.mark.parametrize(("side", "shift"), [(9, 2), (3, 5)])
def test_shifts_are_windows_of_the_reflected_image(side, shift):
    images = noise(400, side)
    result = run(images, shift=shift)[0]
    padded = np.pad(images, [(0, 0), (shift, shift), (shift, shift), (0, 0)], "reflect")
    offsets = [(y, x) for y in range(2 * shift + 1) for x in range(2 * shift + 1)]
    matches = np.array([same(result, padded[:, y : y + side, x : x + side]) for y, x in offsets])
    assert matches.any(0).all() and matches.any(1).all()


@pytest.mark.parametrize("side", [2, 7, 32, 45])
def test_resampling_agrees_with_torch(side):
    images, rng = noise(8, side), np.random.default_rng(0)
    windows = np.stack([rng.uniform(-3, side, (8, 2)), rng.uniform(-1, 1, (8, 2))], 2)
    ys, xs = (_positions(*windows[:, axis].T, side) for axis in (0, 1))
    draws = Draws(ys, xs, None, torch.zeros(8, 4), None)
    result, _ = apply_draws(torch.tensor(images), torch.arange(8), draws, 8)
    at = (windows[..., :1] + windows[..., 1:] * np.arange(side)) / (side - 1) * 2 - 1
    grid = np.stack(np.broadcast_arrays(at[:, 1, None, :], at[:, 0, :, None]), 3)
    planes = torch.tensor(images).permute(0, 3, 1, 2).double()
    expected = functional.grid_sample(planes, torch.tensor(grid), "bilinear", "reflection", True)
    np.testing.assert_allclose(result, expected.permute(0, 2, 3, 1), atol=3)


def test_crops_keep_at_least_their_share_of_the_area():
    ramp = np.arange(64, dtype=np.uint8) * 4
    image = np.stack(np.broadcast_arrays(ramp[:, None], ramp, ramp), 2)
    result = run(np.repeat(image[None], 200, 0), crop=0.3)[0].astype(int)
    areas = (result[:, -1, -1, :2] - result[:, 0, 0, :2]).prod(1) / 252**2
    assert 0.29 < areas.min() < 0.35 and 0.9 < areas.max() <= 1


def test_colour_changes_brightness_within_bounds_and_keeps_grey_grey():
    result = run(np.full((200, 4, 4, 3), 100, np.uint8), colour=0.3)[0]
    assert (result == result[:, :1, :1, :1]).all()
    assert 70 <= result.min() < 75 and 125 < result.max() <= 130
    assert run(np.full((50, 4, 4, 3), 255, np.uint8), colour=0.3)[0].min() >= 178


def test_cutout_blanks_one_square():
    result = run(np.zeros((100, 16, 16, 3), np.uint8), cutout=0.25)[0]
    areas = (result == CUTOUT_GREY).all(3).sum((1, 2))
    assert areas.max() == 16 and areas.min() >= 4 and set(np.unique(result)) == {0, 128}


@pytest.mark.parametrize("settings", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.2, "cutmix": 1}])
def test_mixed_labels_say_how_much_of_each_image_there_is(settings):
    levels = np.random.default_rng(0).permutation(np.arange(0, 256, 8, dtype=np.uint8))
    images = np.broadcast_to(levels[:, None, None, None], (32, 11, 11, 3)).copy()
    result, labels = run(images, **settings)
    assert labels.dtype == np.float32 and len(np.unique(labels.diagonal())) > 8
    np.testing.assert_allclose(labels.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(result.mean((1, 2, 3)), labels @ levels, atol=0.51)
    np.testing.assert_array_equal(run(images, np.eye(32, dtype=np.uint8), **settings)[1], labels)


@pytest.mark.parametrize(("count", "side"), [(1, 1), (1, 8), (2, 2), (5, 33)])
def test_the_generator_decides_everything_at_any_shape(count, side):
    first, again, other = (run(noise(count, side), seed=seed, **ALL) for seed in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])
