"""Writes the JSON schemas of the reports: python -m tools.schemas"""

import json
from pathlib import Path

import msgspec
from zeroize_rewrite._reports.audit import Audit
from zeroize_rewrite._reports.evidence import Evidence
from zeroize_rewrite._reports.model import Report, Verification
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._reports.search import Search

FOLDER = Path(__file__).parents[1] / "docs" / "schema"
_DOCUMENTS = {
    "evidence": Evidence,
    "rewrite": Report,
    "verify": Verification,
    "audit": Audit,
    "search": Search,
    "package": PackageReport,
}


def schemas() -> dict[Path, str]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        FOLDER / f"{name}.json": json.dumps(dialect | msgspec.json.schema(document), indent=2) + "\n"
        for name, document in _DOCUMENTS.items()
    }


if __name__ == "__main__":
    for path, text in schemas().items():
        path.write_text(text)
