"""Identification of the files in an output directory that onnxsmith wrote and nobody modified.

The manifest records each written file's SHA-256. Where it has no entry, as in a directory from
release 0.1.0, `report.json` is the evidence.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from onnxsmith.common.hashing import compute_sha256
from onnxsmith.schemas.inspection import Inspection

MODEL_FILE = "model.onnx"
MODEL_FILES = (MODEL_FILE, "model.onnx.data")
JSON_REPORT_FILE = "report.json"
HTML_REPORT_FILE = "report.html"
MARKDOWN_REPORT_FILE = "report.md"
JUNIT_REPORT_FILE = "report.xml"
REPORT_FILES = (JSON_REPORT_FILE, HTML_REPORT_FILE, MARKDOWN_REPORT_FILE, JUNIT_REPORT_FILE)
INSPECTION_FILE = "inspection.json"
MANIFEST_FILE = ".onnxsmith-manifest.json"

# report.json has no digest of its rendered formats, so match their first and last lines.
_RENDERED_REPORT_PATTERNS = {
    HTML_REPORT_FILE: r"<!doctype html>\n.*? · onnxsmith report</title>\n.*</html>\n?",
    MARKDOWN_REPORT_FILE: r"### [✅❌] onnxsmith: .*\nChecked on: [^\n]*\n",
    JUNIT_REPORT_FILE: r'<\?xml [^\n]*\n<testsuites name="onnxsmith: .*</testsuites>\n',
}


class Manifest(BaseModel):
    # By file name. While a file is being replaced, it has both the old and the new digest.
    sha256: dict[str, list[str]]


class _ModelDigest(BaseModel):
    sha256: str


class _ReportEvidence(BaseModel):
    """The fields of `Report` that ownership depends on. Every release writes them."""

    format_version: int
    kind: Literal["optimization", "comparison"]
    status: Literal["verified", "gate_missed"]
    original: _ModelDigest
    optimized: _ModelDigest


def read_manifest(directory: Path) -> Manifest | None:
    return _parse_file(Manifest, directory / MANIFEST_FILE)


def find_owned_files(directory: Path, file_names: Collection[str]) -> dict[str, str]:
    """Return the SHA-256, by name, of each of `file_names` that is as onnxsmith wrote it."""
    manifest = read_manifest(directory) or Manifest(sha256={})
    digests = {
        name: compute_sha256([directory / name])
        for name in file_names
        if _is_regular_file(directory / name)
    }
    report = _parse_file(_ReportEvidence, directory / JSON_REPORT_FILE)

    def is_owned(name: str) -> bool:
        if digests[name] in manifest.sha256.get(name, []):
            return True
        if name in MODEL_FILES:
            return report is not None and name in _find_reported_model(directory, report)
        if name in manifest.sha256:
            return False
        if name == INSPECTION_FILE:
            return _parse_file(Inspection, directory / name) is not None
        if report is None:
            return False
        return name == JSON_REPORT_FILE or _is_rendered_report(directory / name)

    return {name: digest for name, digest in digests.items() if is_owned(name)}


def _find_reported_model(directory: Path, report: _ReportEvidence) -> tuple[str, ...]:
    """Return the names of the model files that the job of `report` wrote, if unmodified."""
    # A comparison's `optimized` is the user's second model, and a failed gate writes no model.
    if (report.kind, report.status) == ("optimization", "verified"):
        for names in ((MODEL_FILE,), MODEL_FILES):
            paths = [directory / name for name in names]
            is_complete = all(map(_is_regular_file, paths))
            if is_complete and compute_sha256(paths) == report.optimized.sha256:
                return names
    return ()


def _is_rendered_report(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return bool(re.fullmatch(_RENDERED_REPORT_PATTERNS[path.name], text, re.DOTALL))


def _is_regular_file(path: Path) -> bool:
    # onnxsmith writes no symlinks, so one is the user's whatever it points to.
    return path.is_file(follow_symlinks=False)


def _parse_file[Document: BaseModel](schema: type[Document], path: Path) -> Document | None:
    try:
        return schema.model_validate_json(path.read_bytes()) if _is_regular_file(path) else None
    except ValidationError:
        return None
