"""Every relative link in the manual leads to a file, and every #anchor to a heading."""

import ast
import re

import pytest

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


def lines_of(path, parts):
    """Of the whole file, or of its named functions, classes and methods."""
    text = (ROOT / path).read_text()
    total = 0
    for name in re.findall("`(.+?)`", parts):
        if path.endswith(".cu"):  # from the line with its name to its closing brace
            (body,) = re.findall(rf"(?ms)^(?:INLINE \w+ )?{name}\(.*?^}}", text)
            total += len(body.splitlines())
            continue
        node = ast.parse(text)
        for word in name.split("."):
            (node,) = (child for child in node.body if getattr(child, "name", "") == word)
        total += node.end_lineno - node.lineno + 1
    return total or len(text.splitlines())


def test_the_reading_path_has_its_parts_and_about_its_lines():
    page = (ROOT / "docs/reading.md").read_text()
    stops = re.findall(r"^\| \d+ \| \[(.+?)\]\S+ \| (.+?) \| (\d+) \|", page, re.MULTILINE)
    assert len(stops) > 10
    for path, parts, stated in stops:
        assert lines_of(path, parts) == pytest.approx(int(stated), abs=10), path
    assert f"| All | | {sum(int(stated) for *_, stated in stops):,} |" in page


def test_the_table_of_the_four_kernels_names_their_tests():
    rows = re.findall(r"src/(\w+)\.cu\).*`make test ARGS=(\S+)`", prose(PAGES[0]))
    assert [name for name, _ in rows] == ["relu", "residual", "rotary", "embedding"]
    for name, path in rows:
        assert path.endswith(f"test_{name}.py") and (ROOT / path).exists()
