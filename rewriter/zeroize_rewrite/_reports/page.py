"""The HTML form of a report: its JSON, with a script that draws it. No text of the report is ever markup."""

import base64
import hashlib
from pathlib import Path


def page(document: str) -> str:
    style, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    data = document.replace("<", r"\u003c")  # so that no name can end the element
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src '{policy_digest(style)}'; script-src '{policy_digest(script)}'">
<title>zeroize-rewrite</title>
<style>{style}</style>
<main></main>
<noscript>This page draws its report with JavaScript. A report named FILE.json holds the same data.</noscript>
<script type="application/json" id="report">{data}</script>
<script>{script}</script>
</html>
"""


def policy_digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
