"""A pack as an in-toto Statement, version 1, for a user's own tool to sign."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath

import msgspec

from zeroize_rewrite._reports.evidence import Evidence

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:zeroize-rewrite:evidence:v1"


def statement(pack: Evidence) -> str:
    """A statement needs a subject, so a pack that names no hardened file is about its reports."""
    subjects = dict(_hardened(pack)) or {report.file.sha256: report.file.path for report in pack.reports}
    document = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": sha256}} for sha256, name in subjects.items()],
        "predicateType": PREDICATE_TYPE,
        "predicate": msgspec.to_builtins(pack),
    }
    return json.dumps(document, indent=1) + "\n"


def _hardened(pack: Evidence) -> Iterator[tuple[str, str]]:
    for package in pack.packages:
        if package.output.sha256:
            yield package.output.sha256, PurePosixPath(package.output.path).name
        for image in package.images:
            yield image.output_id.removeprefix("sha256:"), f"configuration of {next(iter(image.names), 'an image')}"
    yield from ((file.hardened.sha256, file.name) for file in pack.files)
    yield from ((file.direct.sha256, f"direct copy of {file.name}") for file in pack.files if file.direct)
