"""One validation turns plain values into typed settings, or into a message that names the key."""

import re
import typing
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cnn_lab.settings import Settings
from cnn_lab.settings.blocks import Module
from cnn_lab.settings.data import DataSettings, sources
from cnn_lab.settings.model import named, walk
from cnn_lab.system.errors import UnknownKeyError, UserError, suggest


def validate(values: Any) -> Settings:
    if not isinstance(values, dict):
        raise UserError("A config is a mapping of keys to values.")
    try:
        return Settings.model_validate(values)
    except ValidationError as failure:
        # A misspelt key also leaves one missing, and is the better thing to report.
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(errors, values) from None


def imported_code(settings: Settings) -> list[str]:
    """The import paths that using these settings would run."""
    modules = [block.path for block in walk(settings.model.blocks) if isinstance(block, Module)]
    parts = filter(None, (getattr(settings.loss, "path", None), settings.augment.path))
    return [*modules, *parts, *(str(each.get("_target_")) for each in settings.loggers.values())]


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The settings classes that a field may hold, through lists and unions."""
    if annotation is DataSettings:
        return list(sources())
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in typing.get_args(annotation) for section in sections_in(part)]


def type_names(section: type[BaseModel]) -> tuple[str, ...]:
    field = section.model_fields.get("type")
    return typing.get_args(field.annotation) if field else ()


def _locate(location: tuple[int | str, ...], values: Any) -> tuple[str, type[BaseModel]]:
    """Pydantic's location as the key that a user types, and the section that holds it."""
    words: list[str] = []
    owner: type[BaseModel] = Settings
    options = [owner]
    for part in location:
        if not options:
            break  # what follows names the member of a union
        if isinstance(part, int) and words[-1:] == ["blocks"]:
            values = values[part]
            words = ["model", "blocks", values["name"]]
        elif len(options) > 1:
            options = [section for section in options if part in type_names(section)]
        else:
            owner = options[0]
            owner.model_rebuild()
            words.append(str(part))
            values = values.get(part) if isinstance(values, dict) else None
            values = named(values) if words == ["model"] else values
            field = owner.model_fields.get(str(part))
            options = sections_in(field.annotation) if field else []
    return ".".join(words), owner


def _place(key: str, word: str, owner: type[BaseModel]) -> str:
    """Where the unknown `word`, which ends `key`, may belong."""
    parent = key.removesuffix(word)
    if "." in word:
        return "In a YAML file, nest the parts of a key, as in `optimizer: {lr: 0.1}`."
    if parent == f"{word}.":
        return f"A file in {word}/ is inside `{word}:` already. Remove that line."
    word = word.replace("learning_rate", "lr")
    homes = [
        (group, name, section)
        for group, field in Settings.model_fields.items()
        for section in sections_in(field.annotation)
        for name in section.model_fields
        if word in (name, name.removeprefix("max_")) and "blocks." not in parent
    ]
    if options := [type_names(s)[0] for g, name, s in homes if key == f"{g}.{name}"]:
        return f"It belongs to {' and '.join(f'{parent[:-1]}={name}' for name in options)}."
    if elsewhere := dict.fromkeys(f"{group}.{name}" for group, name, _ in homes):
        return f"Did you mean {' or '.join(elsewhere)}?"
    every = "" if parent else " `cnn-lab --cfg job` prints every key."
    return suggest(word, owner.model_fields, parent) + every


def _explain(errors: list[ErrorDetails], values: dict[str, Any]) -> UserError:
    error = errors[0]
    key, owner = _locate(error["loc"], values)
    match error["type"]:
        case "extra_forbidden" | "invalid_key":
            remedy = _place(key, str(error["loc"][-1]), owner)
            return UnknownKeyError(f"Unknown key {key}. {remedy}", key)
        case "missing":
            return UserError(f"{key} is missing. Set it, as in {key}=…")
        case "int_from_float":
            return UserError(
                f"{key}={error['input']!r}: it should be a whole number. "
                "To search whole numbers, write int(interval(LOW,HIGH))."
            )
        case "union_tag_invalid":
            tag, tags = error["ctx"]["tag"], error["ctx"]["expected_tags"].replace("'", "")
            remedy = suggest(tag, tags.split(", "))
            if tag in ("flatten", "relu", "softmax"):
                remedy = "Flattening, a conv or dense block's ReLU and the softmax are implied."
            return UserError(f"{key}: unknown type {tag}. {remedy}")
        case "literal_error" if error["input"] == "softmax" and key.endswith(".activation"):
            return UserError(f"{key}: the loss applies the softmax, so leave it out.")
        case "string_pattern_mismatch" if key.endswith(".name"):
            return UserError(f"{key}: a name may hold only letters, digits, _ and -. Rename it.")
        case "list_type" if key.endswith(".blocks"):
            return UserError(f"{key} must be a list. Write each block as `- {{type: conv}}`.")
        case "union_tag_not_found":
            return UserError(f"{key}.type is missing. Name the kind of {key} in its YAML file.")
        case "model_type" | "model_attributes_type":
            return UserError(f"{key} holds several settings. Set one, as in {key}.KEY=VALUE.")
    # A value that fits no member of a union has one error for each.
    wishes = [e["msg"] for e in errors if _locate(e["loc"], values)[0] == key]
    wishes = [re.sub(r"^\w+ (?=should)|^Value error, |, un.*", "", wish) for wish in wishes]
    return UserError(f"{key}={error['input']!r}: it {', or '.join(dict.fromkeys(wishes))}.")
