"""The manual's links and paths lead somewhere, and the reading guide is as short as it says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PATH = re.compile(
    r"(?<![\w/.-])(?:tools|server|quant|models|gpu|cuda_src|tests|docs|deploy)/[\w/.-]*\.(?:py|cuh?|h|md)\b"
)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text("utf-8")
    assert [path for path in PATH.findall(text) if not (ROOT / path).exists()] == []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_reading_guides_files_have_under_5000_lines():
    rows = re.findall(r"^\| `.*", (ROOT / "docs/internals/reading-guide.md").read_text("utf-8"), re.MULTILINE)
    files = PATH.findall("\n".join(rows))
    assert len(files) > 20
    assert sum(len((ROOT / file).read_text("utf-8").splitlines()) for file in files) < 5000
