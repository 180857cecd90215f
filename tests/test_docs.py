"""The manual stays short, and whatever points into it leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_exists(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not exists(link, page)] == []


def test_every_page_that_the_source_names_exists():
    sources = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".c", ".h")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in sources)
    links = set(re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", text))
    assert links
    assert [link for link in links if not exists(link, ROOT / "README.md")] == []


def test_the_manual_has_at_most_23000_words():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 23_000
