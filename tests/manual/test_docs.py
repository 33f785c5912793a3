"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order in one namespace. `<!-- ranks: N -->` on its first line runs them on N ranks,
and `<!-- fragment -->` before a block has that block only compiled.
"""

import ast
import contextlib
import inspect
import re
from pathlib import Path

import pytest

import halfstep

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"(<!-- fragment -->\n+)?```python\n(.*?)```", re.DOTALL)


def run_page(page, folder):
    text, namespace = page.read_text(), {"__name__": "example"}
    with contextlib.chdir(folder):
        for block in BLOCK.finditer(text):
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            code = compile(lines_before + block[2], str(page), "exec")
            if not block[1]:
                exec(code, namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(ranks, page, tmp_path):
    world = re.match(r"<!-- ranks: (\d) -->", page.read_text())
    ranks.run(int(world[1]) if world else 0, run_page, page, tmp_path, timeout=180)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_names_every_argument_and_member():
    page = (ROOT / "docs/api.md").read_text()
    members = [name for name in vars(halfstep.Optimizer) if not name.startswith("_")]
    arguments = [*inspect.signature(halfstep.Optimizer).parameters, *inspect.signature(halfstep.LossScale).parameters]
    assert [name for name in members + arguments if f"`{name}" not in page] == []


def test_the_map_has_one_row_for_each_file():
    source, rows = ROOT / "src/halfstep", []
    for section in (ROOT / "ARCHITECTURE.md").read_text().split("\n### ")[1:]:
        folder = re.match(r"`(\w+/)`|", section)[1] or ""
        rows += [source / folder / name for name in re.findall(r"^\| `(\S+\.py)` \|", section, re.MULTILINE)]
    has_code = [path for path in source.rglob("*.py") if len(ast.parse(path.read_text()).body) > 1]
    assert sorted(rows) == sorted(has_code)
