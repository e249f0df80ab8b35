"""Time a training step of the command and of the Python API, alone and beside a busy process.

python benchmarks/busy.py [PART OF A NAME...]
"""

import contextlib
import subprocess
import sys
import tempfile

from measuring import CNN_LAB, machine, measure, step_seconds

# Torch comes first, as in a notebook, so that its threads have been set up already.
API = [sys.executable, "-c", "import sys, torch, cnn_lab; cnn_lab.train(*sys.argv[1:])"]
BACKBONE = "model.blocks.backbone"
CASES = {
    "photo128": ["experiment=demo", "trainer.max_epochs=2", "trainer.log_every_n_steps=10"],
    "mobilenetv3": [
        *("experiment=finetune", "data=demo", "data.images=704", "data.val_fraction=0"),
        *(f"{BACKBONE}.model=mobilenetv3_large_100", f"{BACKBONE}.download=false"),
        *("trainer.max_epochs=1", "trainer.log_every_n_steps=2"),
    ],
}


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def step(launcher, words):
    with tempfile.TemporaryDirectory() as run:
        measured = measure(*launcher, *words, "trainer.accelerator=cpu", f"hydra.run.dir={run}")
        return 1000 * step_seconds(run), measured.megabytes


def main(*parts):
    print(f"{machine()}\n\n| Network | Through | Alone, ms | Beside, ms | Speed kept | Peak MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name, words in CASES.items():
        if parts and not any(part in name for part in parts):
            continue
        for way, launcher in {"The command": CNN_LAB, "`cnn_lab.train`": API}.items():
            alone, megabytes = step(launcher, words)
            with busy_process():
                beside, _ = step(launcher, words)
            figures = f"{alone:.1f} | {beside:.1f} | {alone / beside:.0%} | {megabytes:,.0f}"
            print(f"| {name} | {way} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
