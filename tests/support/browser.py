"""Shows a page in headless Chromium."""

import html
import json
import re

from .building import need, tool

# Drives the page from outside, as a user would. The page's own policy would refuse a script that was added to it.
HARNESS = """<!doctype html><meta charset="utf-8"><pre></pre><iframe src="page.html" width="1300" height="900"></iframe>
<script>
document.querySelector("iframe").onload = ({ target }) => {
  const page = target.contentDocument, one = (css) => page.querySelector(css);
  const all = (css) => [...page.querySelectorAll(css)];
  const cells = (id, n) => all(`#${id} tbody td:nth-child(${n})`).map((cell) => cell.textContent);
  const status = (id) => one(`#${id} [role=status]`).textContent;
  const sort = (id, title) => all(`#${id} th button`).find((button) => button.textContent === title).click();
  const type = (id, text) => Object.assign(one(`#${id} input`), { value: text }).dispatchEvent(new Event("input"));
  const seen = {};
  try { STEPS } catch (error) { seen.error = String(error); }
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


def chromium(folder, *words):
    need("chromium")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"]
    options += ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
    return tool("chromium", *options, f"--user-data-dir={folder}/profile", *words)


def browse(folder, page, steps, *flags):
    (folder / "page.html").write_bytes(page)
    (folder / "harness.html").write_text(HARNESS.replace("STEPS", steps))
    dom = chromium(folder, *flags, "--dump-dom", (folder / "harness.html").as_uri())
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert "error" not in seen, seen["error"]
    return seen
