"""The elements that all parts of a pack's page are made of."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from zeroize_rewrite._reports.page import Content, tag


def table(kind: str, headings: Sequence[str], rows: Iterable[Content]) -> Element:
    head = tag("thead", tag("tr", (tag("th", heading, scope="col") for heading in headings)))
    return tag(f"table.{kind}", head, tag("tbody", (tag("tr", cells) for cells in rows)))


def section(name: str, heading: str, introduction: str, *content: Content) -> Element:
    return tag("section", tag("h2", heading), tag("p.faint", with_code(introduction)), content, id=name)


def with_code(text: str) -> Content:
    """Backquotes mark a command. In a name from a binary they change only the font."""
    parts = text.split("`")
    return text if len(parts) % 2 == 0 else [tag("code", p) if n % 2 else p for n, p in enumerate(parts)]


def cited(numbers: Iterable[int]) -> Content:
    return [(" " if index else "", tag("a", f"[{n}]", href=f"#report-{n}")) for index, n in enumerate(numbers)]
