"""Renders templates: a whole page that needs no network, or a fragment. Users' text is escaped, and stays text."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from edcap_dist.report.formatting import literal, percent

_PACKAGE = "edcap_dist.report"


def document(template: str, **context: Any) -> str:
    """A template that extends `base.html`, with the styles and the script inside it."""
    folder = files(_PACKAGE) / "templates"
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return rendered(template, style=Markup(style), script=Markup(script), script_hash=digest, **context)


def rendered(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def value_text(value: Any) -> str:
    """A feature's value. A number has the digits that a table usually gives it."""
    if value is None:
        return "missing"
    return f"{value:.{7 if abs(value) < 1e4 else 12}g}" if isinstance(value, float) else literal(value)


@cache
def _environment() -> jinja2.Environment:
    def shown(value: Any) -> Any:
        return literal(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment
