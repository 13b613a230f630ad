"""Runs the manual's complete examples, and follows its links."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
        complete = [block for block in map(textwrap.dedent, blocks) if re.search(r"^import adcc", block, re.MULTILINE)]
        yield from (pytest.param(block, id=f"{page.stem}-{number}") for number, block in enumerate(complete))


@pytest.mark.parametrize("source", list(examples()))
def test_example_runs(source, write, adcc_cli):
    for optional in re.findall(r"^import (torch|jax|cupy)", source, re.MULTILINE):
        pytest.importorskip(optional)
    done = adcc_cli("run", write("example.py", source))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
