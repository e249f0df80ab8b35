"""`KEY=VALUE` words: parsing them, and applying them to plain values."""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any

from cnn_lab.settings import Settings
from cnn_lab.settings.data import DECODING_KEYS, DataSettings
from cnn_lab.settings.hydra_adapter import Axis, parse_value
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import user_path

GROUPS = ("data", "model", "loss", "optimizer", "schedule", "augment", "experiment")
PATH_KEYS = (
    "data.root",
    "data.table",
    "data.url",
    "data.corrections",
    "data.split_from",
    "model.init_from",
)
FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
LIMITS = {"trainer.max_epochs", "trainer.max_steps"}

Overrides = dict[str, Any]


def parse(words: Sequence[str], sweep: bool = False) -> Overrides:
    """Values by key, with an `Axis` for each swept key. Hydra's own keys keep their text."""
    overrides: Overrides = {}
    for word in words:
        if not isinstance(word, str):
            raise UserError(
                f"Cannot read {word!r:.40}. Give settings as text, KEY=VALUE, and images as data=."
            )
        key, equals, text = word.partition("=")
        if not equals or not key.strip("+"):
            raise UserError(
                f"Cannot read {word!r}. Give each setting as one word, KEY=VALUE, "
                "as in data.root=photos or optimizer.lr=3e-4."
            )
        key = key.lstrip("+")
        if key == "data.corrections" and re.fullmatch(r"\[.*\]", text):
            value: Any = _parse_paths(text)
        elif key in PATH_KEYS + FOLDER_KEYS or re.fullmatch(r"model\.blocks\.[^.]+\.weights", key):
            value = _parse_path(text, sweep and key not in FOLDER_KEYS)
        elif key == "data.group" and not re.fullmatch(r"[\w,]*", text):
            value = _parse_path(
                text, sweep=False
            )  # Hydra's grammar rejects regular expressions too
        else:
            value = text if is_hydra_key(key) else parse_value(word, text)
        if isinstance(value, Axis) and not sweep:
            raise UserError(
                f"{word} gives several values. Sweep with `cnn-lab -m`, or write a list: [a,b]."
            )
        overrides[key] = value
    return overrides


def is_hydra_key(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def _parse_path(text: str, sweep: bool) -> Any:
    # Hydra's grammar rejects many ordinary paths, and reads some as numbers.
    if text in ("", "null"):
        return None
    if sweep and "," in text and not user_path(text).exists():
        return Axis([_parse_path(part, sweep=False) for part in text.split(",")])
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _parse_paths(text: str) -> list[str | None]:
    """A list in brackets. A path in quotes may hold commas."""
    parts = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+?)\s*(?:,|$)""", text[1:-1])
    return [_parse_path(part, sweep=False) for part in parts]


def apply(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A copy of `values` with the overrides of single keys set; groups are chosen elsewhere."""
    values = copy.deepcopy(values)
    changes = {k: v for k, v in overrides.items() if k not in GROUPS and not is_hydra_key(k)}
    if LIMITS & changes.keys():
        changes = dict.fromkeys(LIMITS) | changes  # a limit from a file must not cut this one short
    for key, value in changes.items():
        *parents, last = key.replace("model.blocks.", "model.edits.", 1).split(".")
        node = values
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, dict):
                raise UserError(f"Cannot set {key}: {parent} is a single value, {node!r}.")
        node[last] = copy.deepcopy(value)
    return values


def flatten(settings: Settings) -> Overrides:
    """The reverse of `apply`: every value under the key that a user would type."""
    return _flatten(settings.model_dump(mode="json"), "")


def data_words(data: DataSettings) -> list[str]:
    """The overrides that name the same images and labels in another run."""
    own = data.model_dump(
        mode="json", exclude_defaults=True, exclude=set(DataSettings.model_fields)
    )
    shared = {"corrections", "group", "drop_leaks", *DECODING_KEYS}
    own |= data.model_dump(mode="json", exclude_defaults=True, include=shared)
    words = [f"data={data.type}"]
    for name, value in own.items():
        key = f"data.{name}"
        as_typed = key in (*PATH_KEYS, "data.group") and isinstance(value, str)
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        words.append(f"{key}={value if as_typed else text}")
    return words


def differing(several: Sequence[Settings]) -> list[Overrides]:
    """Each one's values of the keys on which they disagree."""
    flat = [flatten(settings) for settings in several]
    keys = dict.fromkeys(key for values in flat for key in values)
    unequal = [key for key in keys if any(values.get(key) != flat[0].get(key) for values in flat)]
    return [{key: values.get(key) for key in unequal} for values in flat]


def _flatten(values: dict[str, Any], prefix: str) -> Overrides:
    flat: Overrides = {}
    for key, value in values.items():
        if key == "blocks" and isinstance(value, list):
            flat[prefix + key] = [block["name"] for block in value]
            for block in value:
                settings = {k: v for k, v in block.items() if k != "name"}
                flat |= _flatten(settings, f"model.blocks.{block['name']}.")
        elif isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
