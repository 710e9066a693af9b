"""The manual's pages, parsed."""

import functools
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(text(page))
