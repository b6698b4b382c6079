"""The manual's links, as a reader on a code host follows them."""

import re

from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    """The page without its code blocks, where a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    """The file and the anchor of each link and image."""
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)\)", without_code):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, target, anchor) for page in PAGES for target, anchor in relative_links(page)]
    assert len(links) > 100
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links(ROOT / "README.md")}
    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked] == []


def test_every_source_file_that_the_contributors_pages_name_exists():
    sources = [path.as_posix() for folder in ("fzero", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    text = "".join((ROOT / page).read_text() for page in ("docs/internals.md", "docs/testing.md", "CONTRIBUTING.md"))
    named = set(re.findall(r"[\w/]+\.py\b", text))
    assert len(named) > 30
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
