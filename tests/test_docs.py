"""The manual's links lead somewhere, and the README's example runs."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def anchors(text):
    """As GitHub makes them from the headings: a repeated one gains a number."""
    headings = re.findall(r"^#{1,6} +(.+?) *$", _FENCED.sub("", text), re.MULTILINE)
    titles = (re.sub(r"\]\([^)]*\)", "", heading) for heading in headings)
    names = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{n}" if (n := names[:place].count(name)) else name for place, name in enumerate(names)}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", _FENCED.sub("", page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_headings = url.fragment and target.suffix == ".md"
        if not target.exists() or (
            has_headings and unquote(url.fragment) not in anchors(target.read_text(encoding="utf-8"))
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `a.b` and c\n## Twice\n## Twice\n```sh\n# comment\nf[0](code)\n```\n`g[0](code)`\n"
        "[1](#ab-and-c) [2](page.md#twice-1) [3](https://example.org/none.md)\n"
        "[`4`](none.md) ![5](none.svg) [6](#comment) [wrapped\ntext](page.md#twice-2)\n"
    )
    assert list(broken_links(page)) == ["none.md", "none.svg", "#comment", "page.md#twice-2"]


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the hub")
def test_readme_example_runs_without_a_gpu():
    blocks = _FENCED.findall(README.read_text(encoding="utf-8"))
    (example,) = (code for language, code in blocks if language == "python")
    script = example + "assert y.shape == (8, 1024) and y.isfinite().all() and y.any()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MOE_KERNELS_BACKEND": "auto"}
    environment.pop("TRITON_INTERPRET", None)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("torch: ")
