"""The README and the docs stay true: their Python runs, and their links lead somewhere."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from example_scripts import pretrained

import attnlayers
from attnlayers.backends import _registry

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def anchors(text):
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def with_snippets():
    for page, text in PAGES.items():
        if SNIPPET.search(text):
            yield pytest.param(page, id=page.name, marks=[pretrained] if " downloads `" in text else [])


@pytest.mark.parametrize("page", list(with_snippets()))
def test_the_snippets_of_a_page_run_in_order_and_give_finite_outputs(page):
    names = {"__name__": page.stem}
    with mock.patch.dict(_registry.BACKENDS):
        for snippet in SNIPPET.finditer(PAGES[page]):
            lines_above = "\n" * PAGES[page].count("\n", 0, snippet.start(1))  # so that a traceback shows the line
            exec(compile(lines_above + snippet[1], page, "exec"), names)
    assert all(value.isfinite().all() for value in names.values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
            broken.append((name, anchor))
    assert not broken


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    assert set(attnlayers.__all__) - words == set()
