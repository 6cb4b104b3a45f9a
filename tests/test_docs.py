"""The manual's links, anchors and paths, and the code that names its pages."""

import importlib.util
import re
import runpy
from pathlib import Path

import onnx

from tools import catalogue_page

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
FOLDERS = ("faithful_ops", "tests", "tools", "benchmarks", "examples")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_the_catalogue_page_is_current():
    assert catalogue_page.PAGE.read_text(encoding="utf-8") == catalogue_page.page(), "python -m tools.catalogue_page"


def test_links_lead_to_a_file_and_a_heading():
    assert not [(page.name, *link) for page in (README, *MANUAL) for link in links(page) if not leads_somewhere(*link)]


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in MANUAL} <= {path for path, _ in links(README)}


def test_the_pages_that_the_code_names_exist():
    sources = [ROOT / "CHANGELOG.md", *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
    named = [
        (source, name, anchor)
        for source in sources
        for name, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", source.read_text("utf-8"))
    ]
    assert named
    assert not [(source, name) for source, name, anchor in named if not leads_somewhere(ROOT / name, anchor)]


def test_the_paths_and_commands_in_the_manual_exist():
    text = "\n".join(page.read_text("utf-8") for page in (README, *MANUAL))
    paths = re.findall(rf"[` ]((?:{'|'.join(FOLDERS)})/[\w/]*(?:\.py)?)", text)
    modules = re.findall(r"(?:`|-m )((?:tools|benchmarks|tests\.commands)\.\w+)", text)
    assert paths and modules
    assert not [path for path in paths if not (ROOT / path).exists()]
    assert not [name for name in modules if not importlib.util.find_spec(name)]


def test_the_plugin_example_runs(tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugin.md").read_text("utf-8"), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    Path("plugin.py").write_text(example, encoding="utf-8")
    runpy.run_path("plugin.py")
    assert "faithful_ops.version" in {entry.key for entry in onnx.load("model.onnx").metadata_props}
