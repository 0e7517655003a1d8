"""The links, tests and flags that the manual shows are real."""

import re
from contextlib import suppress

import pytest

from llmcupy.train import main

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "kernels/README.md"]


def prose(page):
    """The page without its fenced code, where a # starts a comment and not a heading."""
    text = page.read_text(encoding="utf-8")
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, and a hyphen for each space."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))  # in code, a[i](x) is no link
    links = re.findall(r"\]\(([^)\s]+)\)", text)
    return [link for link in links if not re.match(r"\w+:", link) and not resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_seen(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `-e` loads\n"
        "```sh\n# comment\n```\n"
        "[a](#what--e-loads) [b](page.md) [c](https://example.com) `d[i](x)`\n"
        "[e](gone.md) [f](page.md#gone) [`g`](#comment)\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#gone", "#comment"]


def test_the_tests_that_the_pages_name_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    paths = re.findall(r"\btests/[\w/]+\.py", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_flags_that_the_pages_show_exist(capsys):
    """Of each `python train.py` or `llmcupy` command. Two pages name flags gone or to come."""
    for command in ("", "sample", "eval", "export", "prepare", "check", "sweep", "compare"):
        with suppress(SystemExit):
            main([*command.split(), "-h"])
    flag = r"(?<![\w-])--[a-z][a-z0-9-]*"
    known = set(re.findall(flag, capsys.readouterr().out))
    text = "".join(
        page.read_text(encoding="utf-8")
        for page in PAGES
        if page.stem not in ("changelog", "new-part")
    )
    commands = re.findall(r"(?:train\.py|llmcupy) [^`\n]*", text)
    shown = set(re.findall(flag, " ".join(commands)))
    assert shown and shown - known == set()
