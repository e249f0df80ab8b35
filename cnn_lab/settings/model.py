"""A model's settings: a block list, named, edited by name, and kept within limits."""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from cnn_lab.settings.base import AbsolutePath, Count, Section
from cnn_lab.settings.blocks import AnyBlock, Dense, Layer, Pretrained, Repeat, Residual
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UnknownKeyError, UserError, suggest

MAX_BLOCKS = 2000
MAX_NESTING = 16
MAX_IMAGE_SIZE = 4096

Side = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]


class ModelSettings(Section):
    image_size: Side | tuple[Side, Side] | Literal["auto"] = 32
    """Pixels a side, or `[height,width]`. `auto` gives fewer images a larger square."""
    normalize: Literal["auto", "per_image", "dataset", "none"] = "auto"
    """By each image's statistics, the set's, or `none`. `auto` is `dataset` only above 8 bits."""
    init_from: AbsolutePath | None = None
    """A run whose best weights to start from."""
    blocks: list[AnyBlock] = Field(min_length=1)
    """The network, from its first block to its last."""

    @property
    def size(self) -> Size:
        assert self.image_size != "auto", "`prepare` chooses the size from the data"
        return Size.of(self.image_size)

    @property
    def patch_side(self) -> int:
        """A transformer sees only whole patches, and timm's names give their side. Otherwise 1."""
        named = re.search(r"patch(\d+)", getattr(self.blocks[0], "model", ""))
        return int(named[1]) if named else 1

    @model_validator(mode="before")
    @classmethod
    def _name_and_edit(cls, given: Any) -> Any:
        return named(given)

    @model_validator(mode="after")
    def _check_list(self) -> "ModelSettings":
        last = self.blocks[-1]
        if not isinstance(last, Dense) or last.units is not None:
            raise UserError(
                f"model.blocks.{last.name}: the last block gives one output per class, so it "
                "must be a dense block with no units. End the list with {type: dense}."
            )
        for block in walk(self.blocks):
            if isinstance(block, Dense) and block.units is None and block is not last:
                raise UserError(
                    f"model.blocks.{block.name}.units is missing; only the last block omits it."
                )
            whitens = isinstance(block, Layer) and block.init.type == "whiten"
            if whitens and (block is not self.blocks[0] or getattr(block, "groups", None) != 1):
                raise UserError(
                    f"model.blocks.{block.name}.init.type: whiten is measured on the images, so it "
                    "suits only a first conv block without groups. Use normal here."
                )
            if isinstance(block, Pretrained) and (
                block is not self.blocks[0] or self.normalize != "none"
            ):
                raise UserError(
                    f"model.blocks.{block.name}: a pretrained block normalises the pixels itself. "
                    "Put it first, and set model.normalize=none."
                )
        if _unrolled(self.blocks) > MAX_BLOCKS:
            raise UserError(f"model.blocks repeats to over {MAX_BLOCKS:,} blocks. Lower `times`.")
        return self


def named(given: Any) -> Any:
    """A model's plain values with every block named and `edits` applied."""
    if not isinstance(given, dict) or not isinstance(given.get("blocks"), list):
        return given
    model = copy.deepcopy(given)
    _edit(_name_blocks(model["blocks"]), model.pop("edits", None) or {})
    if model["blocks"] and model["blocks"][-1]["type"] == "dense":
        model["blocks"][-1].setdefault("activation", "none")
    return model


def walk(blocks: Sequence[AnyBlock]) -> Iterator[AnyBlock]:
    """Every block as written, nested ones after their parent."""
    for block in blocks:
        yield block
        if isinstance(block, Residual | Repeat):
            yield from walk(block.blocks)


def _unrolled(blocks: Sequence[AnyBlock]) -> int:
    return sum(
        1 + getattr(block, "times", 1) * _unrolled(getattr(block, "blocks", [])) for block in blocks
    )


def _walk_raw(blocks: list[Any], depth: int = 1) -> Iterator[dict[str, Any]]:
    if depth > MAX_NESTING:
        raise UserError(f"model.blocks nests more than {MAX_NESTING} deep. Flatten the list.")
    for index, block in enumerate(blocks):
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise UserError(
                f"model.blocks: {block!r} has no type. Write it as {{type: conv, channels: 8}}."
            )
        blocks[index] = block = copy.deepcopy(block)  # a YAML alias shares one dict between places
        yield block
        if isinstance(block.get("blocks"), list):
            yield from _walk_raw(block["blocks"], depth + 1)


def _name_blocks(blocks: list[Any]) -> dict[str, dict[str, Any]]:
    by_name: dict[str, dict[str, Any]] = {}
    seen: Counter[str] = Counter()
    for block in _walk_raw(blocks):
        seen[block["type"]] += 1
        name = block["name"] = str(block.get("name") or f"{block['type']}{seen[block['type']]}")
        if name in by_name:
            raise UserError(f"model.blocks: two blocks are named {name}. Rename one.")
        by_name[name] = block
        if len(by_name) > MAX_BLOCKS:
            raise UserError(f"model.blocks has over {MAX_BLOCKS:,} blocks. Shorten the list.")
    return by_name


def _edit(by_name: dict[str, dict[str, Any]], edits: Any) -> None:
    if not isinstance(edits, dict) or not all(isinstance(e, dict) for e in edits.values()):
        raise UserError("Name a block and its setting, as in model.blocks.conv1.channels=32.")
    for name, changes in edits.items():
        if (block := by_name.get(str(name))) is None:
            key = f"model.blocks.{name}"
            raise UnknownKeyError(f"{key}: no such block. {suggest(str(name), by_name)}", key)
        inner = {child["name"] for child in block.get("blocks", [])}
        for key, value in changes.items():
            if key in inner and isinstance(value, dict):
                _edit(by_name, {key: value})
            elif isinstance(value, dict) and isinstance(block.get(key), dict):
                block[key] |= value
            else:
                block[key] = value
