"""Write reference.md from the settings classes: python docs/make_reference.py"""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

from pydantic import BaseModel

from cnn_lab.settings import Settings
from cnn_lab.settings.blocks import AnyBlock, Init
from cnn_lab.settings.validation import sections_in, type_names

INTRODUCTION = """\
# Reference of keys and blocks

Made from `cnn_lab/settings/` by `python docs/make_reference.py`. [Configuration](configuration.md)
says how to set a key, and [Blocks](blocks.md) how to write a model.
"""


def meanings(section):
    """The string under each field, in the class and its parents."""
    found = {}
    for parent in reversed(section.__mro__):
        if parent.__module__.startswith("cnn_lab"):
            body = ast.parse(inspect.getsource(parent)).body[0].body
            for field, after in itertools.pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[field.target.id] = " ".join(after.value.value.split())
    return found


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def table(sections, prefix):
    """One row for each key, and for each default where the options differ."""
    rows = {}
    for section in sections:
        described = meanings(section)
        for name, field in section.model_fields.items():
            default = field.get_default(call_default_factory=True)
            is_group = section is Settings and sections_in(field.annotation)
            if (
                (name == "type" and section is not Init)
                or is_group
                or isinstance(default, BaseModel)
            ):
                continue
            shown = (
                "required" if field.is_required() else f"`{json.dumps(default)}`".replace('"', "")
            )
            shown = "`<type><n>`" if name == "name" else shown
            # Words that the meaning explains need no list.
            words = [f"`{choice}`" for choice in choices(field.annotation)]
            named = "" if all(w in described.get(name, "") for w in words) else ", ".join(words)
            meaning = f"{described.get(name, '')} {f'Takes {named}.' if named else ''}".strip()
            rows.setdefault((name, shown, meaning), []).append(section)
    several = len(sections) > 1
    lines = [f"| Key | {'For | ' * several}Default | Meaning |", "|---" * (3 + several) + "|"]
    for (name, shown, meaning), owners in rows.items():
        options = (
            "all" if owners == sections else ", ".join(n for s in owners for n in type_names(s))
        )
        lines.append(f"| `{prefix}{name}` | {f'{options} | ' * several}{shown} | {meaning} |")
    return "\n".join(lines)


def reference():
    parts = [INTRODUCTION, table([Settings], "") + "\n"]
    for group, field in Settings.model_fields.items():
        if sections := sections_in(field.annotation):
            parts.append(f"## {group}\n\n{table(sections, f'{group}.')}\n")
    blocks = sections_in(AnyBlock)
    types = ", ".join(f"`{name}`" for block in blocks for name in type_names(block))
    parts.append(f"## Blocks\n\nThe types are {types}.\n\n{table(blocks, '')}\n")
    parts.append(f"`conv` and `dense` also take `init`:\n\n{table([Init], 'init.')}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
