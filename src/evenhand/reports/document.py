"""The content of a report as plain values, and its rendering as one offline HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import jinja2
import vl_convert
from markupsafe import Markup
from pydantic import JsonValue

type ChangeStatus = Literal["improved", "worsened", ""]


@dataclass(frozen=True)
class TableCell:
    text: str
    sort_key: float | None = None  # None for a cell that is not numeric.
    note: str = ""  # Secondary text, such as a confidence interval.
    status: ChangeStatus = ""


@dataclass(frozen=True)
class ReportTable:
    headers: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    caption: str = ""


@dataclass(frozen=True)
class Figure:
    name: str  # The stem of its file names.
    spec: dict[str, JsonValue] = field(repr=False)  # Vega-Lite.
    caption: str

    @cached_property
    def svg(self) -> Markup:
        # Vega escapes all text, and fetches nothing if `allowed_base_urls` is empty.
        return Markup(vl_convert.vegalite_to_svg(self.spec, allowed_base_urls=[]))

    def render_png(self) -> bytes:
        return vl_convert.svg_to_png(str(self.svg), scale=2)


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[ReportTable] = ()


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    findings: Sequence[str]
    summary: Sequence[ReportTable]  # The short tables, for a terminal or a notebook.
    sections: Sequence[Section]
    next_step: str = ""  # A suggested command, without local paths.

    @property
    def figures(self) -> list[Figure]:
        return [figure for section in self.sections for figure in section.figures]

    def render_html(self, template_name: str = "document.html") -> str:
        loader = jinja2.PackageLoader("evenhand.reports")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return environment.get_template(template_name).render(document=self)
