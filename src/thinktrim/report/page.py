"""Renders a template to one file that needs no network and runs no script."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from thinktrim.store.files import replacing

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["show"] = format


def write_page(path: Path, template: str, **values: Any) -> None:
    """`template` extends base.html, filling its `title` and `content` blocks."""
    with replacing(path) as partial:
        partial.write_text(TEMPLATES.get_template(template).render(values), encoding="utf-8")
