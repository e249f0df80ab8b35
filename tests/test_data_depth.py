"""Images of more than 8 bits, of several bands or pages, and of odd shapes."""

import json
import os
import re
from pathlib import Path

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image
from running import cli

import cnn_lab
from cnn_lab.data.images import UnreadableImage, decode
from cnn_lab.data.images.scale import extent, measure
from cnn_lab.data.sources import load_dataset
from cnn_lab.data.sources.folder import Folder

TINY = ["data=folder", "data.root=scans", "model=tiny", "model.image_size=16", "trainer.threads=1"]


def scenes(count=12, seed=0, shape=(16, 16)):
    """Values in 0–1. A `spot` has a bright square."""
    rng = np.random.default_rng(seed)
    for label in ("plain", "spot"):
        for number in range(count):
            scene = rng.uniform(0, 0.4, shape)
            if label == "spot":
                scene[4:10, 1:7] += 0.6
            yield f"{label}/{seed}-{number}", scene


def write(save, suffix="tif", **options):
    stored = {}
    for name, scene in scenes(**options):
        (path := Path("scans", f"{name}.{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        save(path, scene)
        stored[f"{name}.{suffix}"] = scene
    return stored


def load(**settings):
    return load_dataset(Folder(root="scans", **settings), 16)


def tiff(convert, **options):
    return lambda path, scene: tifffile.imwrite(path, convert(scene), **options)


def with_holes(scene, fill):
    values = (scene * 30 - 40).astype(np.float32)
    values[-3:] = fill
    return values


KINDS = {
    "narrow.png": lambda path, x: Image.fromarray((30_000 + x * 200).astype("u2")).save(path),
    "narrow colour.png": lambda path, x: path.write_bytes(
        imagecodecs.png_encode(np.dstack([(30_000 + x * 200).astype("u2")] * 3))
    ),
    "around 255.pgm": lambda path, x: Image.fromarray((x * 300).astype("u2")).save(path),
    "signed.tif": tiff(lambda x: (x * 1500 - 1000).astype("i2")),
    "32 bits.tif": tiff(lambda x: (2**30 + x * 500).astype("u4")),
    "tiny floats.tif": tiff(lambda x: x * 1e-9, compression="lzw"),
    "half floats.tif": tiff(lambda x: x.astype("f2")),
    "big-endian.tif": tiff(lambda x: (x * 4000).astype(">u2"), byteorder=">"),
    "white is zero.tif": tiff(lambda x: 65535 - (x * 900).astype("u2"), photometric="miniswhite"),
    "nan.tif": tiff(lambda x: with_holes(x, np.nan)),
    "no data.tif": tiff(lambda x: with_holes(x, -9999)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_set_gets_one_scale_that_spans_its_values(kind):
    stored = write(KINDS[kind], kind[-3:])
    dataset = load()
    pixels = dataset.pixels[dataset.rows, :13, :, 0].ravel()
    truth = np.array([stored[dataset.paths[row]][:13] for row in dataset.rows]).ravel()
    assert np.abs(np.polyval(np.polyfit(truth, pixels, 1), truth) - pixels).mean() < 1
    assert np.corrcoef(truth, pixels)[0, 1] > 0.999 and np.ptp(pixels) > 120
    assert not dataset.skipped and not any("Duplicates" in note for note in dataset.notes)
    assert dataset.split_rows() == load().split_rows()


def test_only_training_images_decide_the_range():
    write(tiff(lambda x: (x * 500).astype("f4")))
    Path("scans").rename("train")
    write(tiff(lambda x: (x * 900).astype("f4")), seed=1)
    Path("scans").rename("val")
    Path("scans").mkdir()
    for split in ("train", "val"):
        Path(split).rename(Path("scans", split))
    low, high = load().measured_range
    assert low == 0 and 490 < high < 530


@pytest.mark.parametrize("seed", range(20))
def test_a_hot_pixel_or_a_broken_image_leaves_the_range_alone(seed):
    rng = np.random.default_rng(seed)
    low, span = rng.normal() * 10.0 ** rng.integers(5), 10.0 ** rng.integers(-3, 5)
    images = low + span * rng.random((40, 32, 32, 1))
    images[::2, 3, 3] = low + 1e3 * span
    images[7] += 1e4 * span
    black, white = measure(list(map(extent, images)), among_bytes=False)
    assert black <= low + 0.02 * span and low + 0.98 * span <= white
    assert white - black <= 2.05 * span


def test_a_run_scales_files_arrays_and_its_export_alike():
    stored = write(KINDS["signed.tif"])
    run = cnn_lab.train(*TINY, "trainer.max_steps=40")
    low, high = run.read_settings().data.range
    assert run.result.val["accuracy"] == 100 and -1100 < low <= -990 and 480 < high < 600
    model, files = cnn_lab.load(run), [Path("scans", name) for name in stored]
    arrays = [tifffile.imread(file) for file in files]
    chances = [prediction.probability for prediction in model.predict(files)]
    for same in (arrays, [array.astype(float) for array in arrays]):
        assert [prediction.probability for prediction in model.predict(same)] == chances

    cli("export", run.path, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["range"]) == [low, high]
    levels = np.rint((np.array(arrays) - low) / (high - low) * 255).clip(0, 255).astype(np.uint8)
    (found,) = session.run(None, {"images": levels[..., None].repeat(3, 3)})
    np.testing.assert_allclose(found.max(1), chances, atol=2e-3)

    write(tiff(lambda x: (x * 10).astype("f4")))
    cli("repeat", run.path, "trainer.max_steps=1", "hydra.run.dir=again")
    assert cnn_lab.load("again").settings.data.range[1] < 12


def test_a_run_on_bytes_takes_wider_types_or_says_why_not():
    write(lambda path, x: Image.fromarray((x * 255).astype("u1")).save(path), "png")
    model = cnn_lab.load(cnn_lab.train(*TINY, "trainer.max_steps=2"))
    array = np.asarray(Image.open("scans/spot/0-0.png"))
    same = [array, array.astype("u2"), array.astype("u2") * 257, array / 255, array.astype(int)]
    assert all((pixels == array[..., None]).all() for _, pixels in model.stream(same))
    Image.fromarray(array.astype("u2")).save("dim.png")
    with pytest.warns(UserWarning):
        errors = [each.error for each in model.predict(["dim.png", array.astype("u2") * 4])]
    assert "8-bit" in errors[0] and "data.range" in errors[1]


def test_per_image_scales_as_runs_without_a_range_did():
    Image.fromarray(np.full((4, 4), 511, "u2")).save("deep.png")
    Image.fromarray(np.full((4, 4), 0.5, "f4")).save("float.tif")
    assert [decode(f, 1, "crop", "per_image").max() for f in ("deep.png", "float.tif")] == [1, 128]


def test_white_is_white_at_any_depth():
    tifffile.imwrite("twelve.tif", np.full((8, 8), 4095, "u2"), bitspersample=12)
    tifffile.imwrite("inverse.tif", np.zeros((8, 8), "u2"), photometric="miniswhite")
    Path("ten.pgm").write_bytes(b"P5 8 8 1023\n" + np.full(64, 1023, ">u2").tobytes())
    assert all((decode(file, 8) == 255).all() for file in Path().iterdir())
    assert (decode("ten.pgm", 8, range=(0, 2046)) == 128).all()


@pytest.mark.parametrize("tagged", ["unassalpha", "unspecified", "png", "array"])
def test_infrared_is_not_transparency(tagged):
    values = np.full((32, 32, 4), (20, 40, 70, 0), np.uint8)
    values[..., 3] = np.random.default_rng(0).integers(5, 200, (32, 32))
    values[0, 0, 3] = 255
    if tagged == "png":
        Image.fromarray(values).save("tile", "PNG")
    elif tagged != "array":
        tifffile.imwrite("tile", values, photometric="rgb", extrasamples=[tagged])
    assert (decode(values if tagged == "array" else "tile", 32) == (20, 40, 70)).all()


def test_a_cut_out_tiff_goes_over_white():
    values = np.zeros((8, 8, 4), np.uint8)
    values[:4, :, 3] = 255
    Image.fromarray(values).save("cut.tif")
    assert decode("cut.tif", 8)[::4, 0, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("count", "options"),
    [
        ("5 pages", {}),
        ("5 bands", {"planarconfig": "separate"}),
        ("5 bands", {"planarconfig": "contig"}),
    ],
)
def test_bands_and_pages_are_picked_by_number(count, options):
    axis = 2 if options.get("planarconfig") == "contig" else 0

    def layered(x):
        return np.stack([(x * 40 * n).astype("u1") for n in range(1, 6)], axis)

    stored = write(tiff(layered, photometric="minisblack", **options))
    with pytest.raises(cnn_lab.UserError, match=rf"24 images.*{count}.*data\.bands"):
        load()
    with pytest.raises(cnn_lab.UserError, match="number 6"):
        load(bands=[6])
    for bands, factors in [([5, 2, 1], (200, 80, 40)), ([3, 4], (120, 160, 0)), (2, (80, 80, 80))]:
        dataset = load(bands=bands)
        expected = stored[dataset.paths[0]][..., None] * factors
        np.testing.assert_allclose(dataset.pixels[0], expected, atol=1)


def test_a_pyramid_is_one_page_and_keeps_its_orientation():
    values = np.arange(32 * 16, dtype="u2").reshape(32, 16) * 128
    with tifffile.TiffWriter("slide.tif") as file:
        file.write(values, extratags=[(274, "H", 1, 6)])
        file.write(values[::2, ::2], subfiletype=1)
    np.testing.assert_allclose(
        decode("slide.tif", (16, 32))[..., 0], values[::-1].T / 257, atol=0.6
    )
    Path("cut.tif").write_bytes(Path("slide.tif").read_bytes()[:700])
    with pytest.raises(UnreadableImage):
        decode("cut.tif", 8)


def test_a_phones_largest_photo_is_read():
    Image.new("L", (16_320, 12_240), 90).save("large.jpg")
    assert (decode("large.jpg", 8) == 90).all()


def test_pad_keeps_the_shape_and_the_whole_picture():
    pixels = decode(np.full((10, 40), 200, np.uint8), (8, 16), "pad")
    assert pixels.shape == (8, 16, 3) and pixels[:, 0, 0].tolist() == [0, 0, *[200] * 4, 0, 0]
    assert decode(np.full((1, 4000), 200, np.uint8), 8, "pad").max() == 200


def test_strips_are_kept_whole_and_get_a_shape_that_works_everywhere():
    write(lambda p, x: Image.fromarray((x * 255).astype("u1")).save(p), "png", shape=(16, 128))
    words = [*TINY, "model.image_size=32"]
    assert "loses 88% to the crop" in cli("describe", *words, "data.resize=crop").stdout
    run = cnn_lab.train(*words, "trainer.max_steps=30")
    assert run.result.val["accuracy"] == 100
    (better,) = re.findall(r"model\.image_size=\[8,88\]", run.log_file.read_text("utf-8"))
    wide = ["model.blocks.conv1.channels=64", "augment=strong", "trainer.tta=flip_shift"]
    run = cnn_lab.train(*words, better, *wide, "trainer.max_steps=3")
    assert "could not be drawn" not in run.log_file.read_text("utf-8")
    cli("predict", run.path, "scans/spot/0-0.png", "--explain", "why")
    assert Image.open(next(Path("why").iterdir())).size == (512, 23)
    assert "(batch, 8, 88, 3)" in cli("export", run.path, "strip.onnx").stdout


@pytest.mark.skipif(os.name != "posix", reason="other systems allow only valid names")
def test_names_that_are_not_utf8_work():
    write(lambda path, x: Image.fromarray((x * 255).astype("u1")).save(path), "png")
    root, label = os.fsdecode(b"caf\xe9"), os.fsdecode(b"t\xe2che")
    Path("scans/spot").rename(Path("scans", label))
    Path("scans").rename(root)
    words = [*TINY, f"data.root={root}", "trainer.max_steps=2"]
    cli("-m", *words, "seed=0,1", "hydra.sweep.dir=sweep")
    assert cnn_lab.load("sweep/1").classes == ["plain", label]
    assert Path("sweep/report.html").is_file() and Path("sweep/1/report.html").is_file()
    for command in (["eval", "--json"], ["export", "model.onnx"], ["report"]):
        cli(command[0], "sweep/0", *command[1:])
    assert os.fsencode(label) in cli(
        "predict", "sweep/0", root, "--top=2", errors="surrogateescape"
    ).stdout.encode(errors="surrogateescape")
