"""The README and the manual: every Python block runs, and every link resolves."""

import ast
import re

import pytest

import orthocal as oc
from tests.support.paths import PROJECT_DIRECTORY

PAGES = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def extract_python_blocks(page):
    """Return the Python blocks of `page`, padded so that a traceback gives the line number in the page."""
    text = page.read_text(encoding="utf-8")
    blocks = [block for block in CODE_BLOCK.finditer(text) if block[1] == "python"]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def format_page_path(page):
    return page.relative_to(PROJECT_DIRECTORY).as_posix()


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page)))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_python_blocks(page)], ids=format_page_path
)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in extract_python_blocks(page):
        exec(compile(block, page, "exec"), namespace)
    fits = {name: value for name, value in namespace.items() if isinstance(value, oc.Fit)}
    assert [name for name, fit in fits.items() if not fit.converged] == []


@pytest.mark.parametrize("page", [*PAGES, PROJECT_DIRECTORY / "CHANGELOG.md"], ids=format_page_path)
def test_links_resolve(page):
    broken_links = []
    for link in list_links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(link)
    assert broken_links == []


def test_the_readme_lists_every_page():
    assert {format_page_path(page) for page in PAGES[1:]} <= set(list_links(PAGES[0]))


def test_the_reference_names_everything_public():
    text = (PROJECT_DIRECTORY / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    public = [f"oc.{name}" for name in oc.__all__] + [
        f"fit.{name}" for name in vars(oc.Fit) if name[0] != "_"
    ]
    assert [name for name in public if name not in text] == []


@pytest.mark.parametrize("page_name", ["architecture.md", "extending.md"])
def test_contributor_pages_cite_existing_paths_and_names(page_name):
    package_directory = PROJECT_DIRECTORY / "src" / "orthocal"
    source_paths = list(package_directory.rglob("*.py"))
    defined_names = {path.stem for path in package_directory.iterdir()}
    for path in source_paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                defined_names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined_names.add(node.id)
    citations = re.findall(r"`([^`\n]+)`", read_prose(PROJECT_DIRECTORY / "docs" / page_name))
    paths = [text for text in citations if re.fullmatch(r"\w[\w/-]*(/|\.py|\.jsonl)", text)]
    # CamelCase and snake_case names. A single lower-case word may be a keyword or a program's output.
    names = [text for text in citations if re.fullmatch(r"[A-Z][a-z]\w*|\w+_\w+", text)]
    assert paths
    assert names
    roots = (package_directory, PROJECT_DIRECTORY)
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
    assert [name for name in names if name not in defined_names] == []
