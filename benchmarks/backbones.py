"""Time the real commands on pretrained backbones, beside the same timm models in stock torch.

python benchmarks/backbones.py [--photos FOLDER] [PART OF A ROW'S NAME...]

The weights are random, which does not change the time. Without photos, it uses drawn pictures.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import CNN_LAB, machine, measure, step_seconds

import cnn_lab
from cnn_lab.data.scan import find_images
from cnn_lab.system.hardware import native_bf16

PEER = [sys.executable, Path(__file__).absolute().with_name("peer_backbone.py")]
DINO = "vit_small_patch14_dinov2"
FROZEN = [(DINO, 140, 1000), (DINO, 280, 250), ("vit_base_patch16_224", 224, 150)]  # and images
FROZEN += [("resnet50", 160, 500), ("convnext_tiny", 160, 500)]
TUNED = [("resnet18", 160), ("mobilenetv3_large_100", 160), ("efficientnet_b0", 160)]
TUNED += [("resnet18", 224), ("resnet50", 128), ("mobilenetv2_100", 200), ("convnext_tiny", 128)]
TUNED += [("vit_tiny_patch16_224", 160)]
STEPS = 16


def backbone(name, side):
    edits = [f"model.blocks.backbone.{word}" for word in (f"model={name}", "download=false")]
    return [*edits, f"model.image_size={side}", "trainer.accelerator=cpu"]


def stock(work, name, side):
    """Its row at the faster precision. Emulated bf16 is never the faster."""
    runs = {p: measure(*PEER, work, name, side, p) for p in ["fp32", "bf16"][: 1 + native_bf16()]}
    precision = min(runs, key=lambda each: float(runs[each].output))
    return f"Stock timm, {precision}", float(runs[precision].output), runs[precision].megabytes


def show(title, rows):
    for tool, seconds, megabytes in rows:
        gain = rows[0][1] / seconds
        print(f"| {title} | {tool} | {1000 * seconds:.1f} | {gain:.2f} | {megabytes:,.0f} |")


def predict_seconds(run, files):
    """For an image, from the first row that `predict` prints to the last, with decoding."""
    with subprocess.Popen([*CNN_LAB, "predict", run, *files], stdout=subprocess.PIPE) as process:
        _, *arrivals = [time.perf_counter() for _ in process.stdout]
    first_batch = sum(at - arrivals[0] < 0.005 for at in arrivals)
    return (arrivals[-1] - arrivals[0]) / (len(files) - first_batch)


def frozen(name, side, count, photos):
    files = list(find_images(photos))
    files = files[:: len(files) // count][:count]
    Path("labels.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files))
    learn = [*CNN_LAB, "learn", "labels.csv", *backbone(name, side)]
    run = f"{name}-{side}"
    measure(*learn, f"hydra.run.dir={run}")  # decodes and compiles
    cached = measure(*learn)
    for file in Path("home/features").iterdir():
        file.unlink()
    computing = measure(*learn)
    rows = [
        stock("frozen", name, side),
        ("`learn`", (computing.seconds - cached.seconds) / count, computing.megabytes),
        (
            "`predict`",
            predict_seconds(run, files),
            measure(*CNN_LAB, "predict", run, *files[:64])[1],
        ),
    ]
    if (name, side, count) == FROZEN[0]:
        measure(*PEER, "export", name, side, "int8.onnx")
        int8 = measure(*PEER, "frozen", name, side, "int8.onnx")
        rows.insert(1, ("onnxruntime, int8", float(int8.output), int8.megabytes))
        one = measure(*CNN_LAB, "predict", run, files[0])
        rows.append(("`predict` on one photo, in all", one.seconds, one.megabytes))
    return rows


def tuned(name, side):
    words = ["experiment=finetune", "data=demo", f"data.images={32 * STEPS}", *backbone(name, side)]
    words += ["data.val_fraction=0", "trainer.max_epochs=1", "trainer.log_every_n_steps=2"]
    peer, run = stock("step", name, side), f"{name}-{side}-tuned"
    measured = measure(*CNN_LAB, *words, f"hydra.run.dir={run}")
    return [peer, ("cnn-lab", step_seconds(run), measured.megabytes)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{machine()}\n\n| Work | Tool | ms | × stock | Peak MB |\n|---|---|--:|--:|--:|")
    photos = arguments.photos or cnn_lab.configure("data=demo").data.root
    works = {f"frozen {case[0]} {case[1]}": (frozen, *case, photos) for case in FROZEN}
    works |= {f"step {name} {side}": (tuned, name, side) for name, side in TUNED}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["CNN_LAB_HOME"] = str(Path("home").absolute())
        for title, (work, *given) in works.items():
            if not arguments.parts or any(part in title for part in arguments.parts):
                show(title, work(*given))


if __name__ == "__main__":
    main()
