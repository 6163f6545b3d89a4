"""Every link between the pages leads to a file, and to one of its headings."""

import re

import pytest
from e2e import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []
