"""HTML for files and notebooks, from `templates/`. Values are escaped, and control characters spelled out."""

import contextlib
from pathlib import Path
from typing import Any

import jinja2

from shotsmith.programs.content import as_text
from shotsmith.text import one_line, shortened, visible

PAGE_FILE = "report.html"


def _finalize(value: Any) -> Any:
    return value if hasattr(value, "__html__") else visible(str(value).replace("\r\n", "\n"))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("shotsmith.pages"),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "text": lambda value, most=1500: shortened(as_text(value), most),
    "line": lambda value, most=80: one_line(as_text(value), most),
    "commas": "{:,}".format,
}


def page_prefix(folder: Path, kind: str) -> str:
    """What goes before a page's file name, so that it replaces only a page of its own kind, as the title gives that."""
    with contextlib.suppress(OSError), (folder / PAGE_FILE).open("rb") as page:
        if f"<title>shotsmith {kind}:".encode() not in page.read(1000):
            return f"{kind}-"
    return ""


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
