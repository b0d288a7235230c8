"""The examples in the docs run as they are written, and the links between the pages lead somewhere."""

import importlib
import re
from pathlib import Path

import pytest

from fresh_ranks import run_fresh

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def example(page, number):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[number]


@pytest.mark.parametrize(("page", "number"), [("python", 0), ("library", 1), ("library", 2)])
def test_example(page, number):
    exec(example(page, number), {})


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 3])
def test_example_on_two_ranks(number):
    code = example("library", number)
    for ending in run_fresh(lambda: exec(code, {}), 2).values():
        assert ending.status == 0, ending.output


def test_the_python_page_lists_the_public_names():
    sections = re.findall(r"^## `(.*)`\n([^#]*(?:#\w[^#]*)*)", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    assert len(sections) == 10
    for module, table in sections:
        first_column = " ".join(re.findall(r"^\| ([^|]*)", table, re.MULTILINE))
        assert set(re.findall(r"`(\w+)`", first_column)) == set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
