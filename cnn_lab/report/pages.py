"""Fill a page's template. Everything is escaped, and a page loads and runs nothing."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

from cnn_lab.task.metrics import METRICS


def render(template: str, **values: Any) -> str:
    page = _ENVIRONMENT.get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a file's name need not be valid text


def _data_uri(image: Image.Image, kind: str = "png") -> str:
    content = io.BytesIO()
    image.save(content, kind, quality=85)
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
_ENVIRONMENT.globals.update(METRICS=METRICS)
_ENVIRONMENT.filters.update(data_uri=_data_uri, number=_number)
