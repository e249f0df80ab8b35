"""The commands' arguments and help."""

import argparse
import textwrap
from pathlib import Path

from cnn_lab.system.errors import UserError, suggest

SUMMARIES = {
    "learn": ("PATH [KEY=VALUE...]", "classify photos, and audit the labels"),
    "describe": ("[KEY=VALUE...]", "show shapes and data, without training"),
    "resume": ("DIR [KEY=VALUE...]", "continue a run, or finish a sweep"),
    "repeat": ("RUN [KEY=VALUE...]", "start a new run with a run's settings"),
    "eval": ("RUN [KEY=VALUE...]", "score a run on its own or other data"),
    "predict": ("RUN PATH...", "label images, as CSV on standard output"),
    "export": ("RUN FILE.onnx", "write the model as one ONNX file"),
    "report": ("DIR...", "write the page of the runs in DIR"),
}
EXAMPLES = """\
examples:
  cnn-lab experiment=demo                      drawn pictures; no download
  cnn-lab model=cifar10 loss=sparse_softmax    CIFAR-10, downloaded once
  cnn-lab learn ~/photos                       your photos, a folder per class
  cnn-lab data=folder data.root=~/photos       the same, trained from scratch
  cnn-lab optimizer.lr=3e-4 trainer.max_epochs=5 model.blocks.conv1.channels=32
  cnn-lab -m loss=softmax,sigmoid seed=0,1,2   a sweep, ranked at the end
  cnn-lab --cfg job                            every key, with its value
"""
HOW_TO_TRAIN = (
    "To train, give only KEY=VALUE words, as in:\n"
    "  cnn-lab data=folder data.root=photos optimizer.lr=3e-4 trainer.max_epochs=5\n"
    "cnn-lab --help shows more."
)


def parse_arguments(words: list[str]) -> tuple[str, argparse.Namespace]:
    name = words[0] if words and words[0] in SUMMARIES else "train"
    parser = _train_parser() if name == "train" else _command_parser(name)
    if name not in ("predict", "report"):
        parser.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="settings to change"
        )
        parser.add_argument(
            "-cd",
            "--config-dir",
            type=Path,
            metavar="DIR",
            help="a folder with YAML files of your own, such as DIR/model/mine.yaml",
        )
        parser.add_argument(
            "-cn", "--config-name", default="config", metavar="NAME", help=argparse.SUPPRESS
        )
    arguments, unknown = parser.parse_known_intermixed_args(words[name != "train" :])
    if name == "train" and arguments.help:
        print(_help(parser))
        parser.exit()
    if unknown:
        remedy = HOW_TO_TRAIN if name == "train" else f"See: cnn-lab {name} --help"
        raise UserError(f"Cannot read {unknown[0]}. {remedy}")
    if name == "train" and arguments.overrides and "=" not in (first := arguments.overrides[0]):
        if first in SUMMARIES:
            raise UserError(f"The command comes first, as in: cnn-lab {first} --config-dir DIR")
        raise UserError(
            f"{first} is neither a command nor KEY=VALUE. {suggest(first, SUMMARIES)}\n"
            + HOW_TO_TRAIN
        )
    return name, arguments


def _train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cnn-lab",
        usage="cnn-lab [-m] [KEY=VALUE...]",
        description="Train an image classifier. Each run gets a new folder under outputs/.",
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B")
    parser.add_argument(
        "-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, and stop"
    )
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # always so
    return parser


def _help(parser: argparse.ArgumentParser) -> str:
    from cnn_lab.settings.compose import Composer
    from cnn_lab.settings.overrides import GROUPS

    composer = Composer()
    lines = [parser.format_help(), EXAMPLES, "other commands, each with its own --help:"]
    lines += [f"  cnn-lab {f'{n} {words}':28} {text}" for n, (words, text) in SUMMARIES.items()]
    lines += ["", "groups and their options:"]
    for group in GROUPS:
        line = f"  {group + '=':12} {', '.join(composer.options(group))}"
        lines.append(textwrap.fill(line, 79, subsequent_indent=" " * 15))
    return "\n".join(lines)


def _command_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"cnn-lab {name}", description=SUMMARIES[name][1])
    if name == "learn":
        parser.add_argument("path", metavar="PATH", help="a folder of class folders, or a table")
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B")
    if name in ("learn", "describe"):
        return parser
    if name == "report":
        parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
        parser.add_argument(
            "-o", "--output", type=Path, metavar="FILE", help="where to write the page"
        )
    else:
        parser.add_argument("run", type=Path, metavar="DIR" if name == "resume" else "RUN")
    parser.add_argument(
        "--trust-code", action="store_true", help="allow the Python code that the folder names"
    )
    if name == "eval":
        parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    if name == "predict":
        parser.add_argument(
            "paths", nargs="+", type=Path, metavar="PATH", help="images, or folders of them"
        )
        parser.add_argument(
            "--top", type=int, metavar="K", help="the K likeliest labels of each image"
        )
        parser.add_argument(
            "--doubt", action="store_true", help="add a column: unsure, unfamiliar or empty"
        )
        parser.add_argument(
            "--precision",
            type=float,
            metavar="P",
            help="how often the answers without doubt should be right (0.95)",
        )
        parser.add_argument(
            "--sort", type=Path, metavar="DIR", help="copy the pictures to a folder for each label"
        )
        parser.add_argument(
            "--embeddings", type=Path, metavar="FILE.npz", help="write the images' features here"
        )
        parser.add_argument(
            "--explain", type=Path, metavar="DIR", help="write Grad-CAM pictures here"
        )
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    if name == "export":
        parser.add_argument("file", type=Path, metavar="FILE.onnx")
        parser.add_argument(
            "--int8", action="store_true", help="quantise it, and score it beside the original"
        )
    return parser
