"""Every relative link and anchor in README.md and docs/ resolves."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))

_CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
_CODE_SPAN = re.compile(r"`[^`\n]*`")
_HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
_LINK = re.compile(r"\]\(([^)\s]+)\)")


def read_prose(page):
    return _CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_links(page):
    return _LINK.findall(_CODE_SPAN.sub("", read_prose(page)))


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = _HEADING.findall(read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for link in list_links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        path = page.parent / url.path if url.path else page
        if not path.exists() or (url.fragment and url.fragment not in list_anchors(path)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", [README, *MANUAL_PAGES], ids=lambda page: page.name)
def test_page_has_no_broken_links(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_file_and_anchor(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `spec`\n[a](#the-spec) [b](page.md#absent) [c](absent.md)\n")
    assert find_broken_links(page) == ["page.md#absent", "absent.md"]


def test_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL_PAGES} - set(list_links(README)) == set()
