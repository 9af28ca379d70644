"""Makes every HTML page: one file that loads nothing and holds its own JSON. No text of a report is ever markup."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from . import vocabulary
from .envelope import Envelope

Content = Element | str | None | Iterable["Content"]

_NEEDS_SCRIPT = "This page draws its report with JavaScript. A report named FILE.json holds the same data."


def report_page(report: Envelope) -> str:
    """A report may have tens of thousands of rows, so a script draws it, a few rows at a time."""
    words = {name: value for name, value in vars(vocabulary).items() if name.isupper()}
    script = f'"use strict";\nconst vocabulary = {json.dumps(words)};\n{_resource("page.js")}'
    main = tag("main", tag("noscript", _NEEDS_SCRIPT))
    return page("zeroize-rewrite", main, "report", report.to_json().decode(), script)


def page(title: str, main: Element, data_id: str, data: str, script: str | None = None) -> str:
    """`data` is JSON. The page's policy lets no script run but the one that is given."""
    style = _resource("page.css")
    policy = f"default-src 'none'; style-src '{_digest(style)}'"
    if script:
        policy += f"; script-src '{_digest(script)}'"
    data = data.strip().replace("<", r"\u003c")  # so that no name can end the element
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
{tostring(tag("title", title), encoding="unicode", method="html")}
<style>{style}</style>
{tostring(main, encoding="unicode", method="html")}
<script type="application/json" id="{data_id}">{data}</script>
{f"<script>{script}</script>" if script else ""}
</html>
"""


def tag(name: str, *content: Content, **attributes: str) -> Element:
    """`name` may have classes, as in "td.left". Strings only ever become text."""
    kind, *classes = name.split(".")
    element = Element(kind, attributes | ({"class": " ".join(classes)} if classes else {}))
    for part in _flat(content):
        if isinstance(part, Element):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + part
        else:
            element.text = (element.text or "") + part
    return element


def _flat(content: Content) -> Iterator[Element | str]:
    if isinstance(content, Element | str):
        yield content
    elif content is not None:
        for part in content:
            yield from _flat(part)


def _resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
