"""Fill a page's template. Everything is escaped. A page loads nothing, and runs one script."""

import base64
import hashlib
import io
from importlib import resources
from typing import Any

import jinja2
from PIL import Image

from cnn_lab.runs.split import join_labels
from cnn_lab.system.storage import to_cell
from cnn_lab.system.text import counted
from cnn_lab.task.metrics import METRICS


def render(template: str, **values: Any) -> str:
    page = _ENVIRONMENT.get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a file's name need not be valid text


def _data_uri(image: Image.Image, kind: str = "png") -> str:
    content = io.BytesIO()
    image.save(content, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _number(value: float | None, form: str = ",") -> str:
    return "–" if value is None else format(value, form)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("cnn_lab.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_SCRIPT = resources.files("cnn_lab.report").joinpath("templates/page.js").read_text("utf-8")
_ENVIRONMENT.globals.update(
    METRICS=METRICS,
    SCRIPT=_SCRIPT,
    SCRIPT_HASH=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
)
_ENVIRONMENT.filters.update(
    data_uri=_data_uri, number=_number, counted=counted, cell=to_cell, joined=join_labels
)
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
