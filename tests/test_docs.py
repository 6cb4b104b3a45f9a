import re
from pathlib import Path

from tools import catalogue_page

ROOT = Path(__file__).parent.parent


def test_the_catalogue_page_is_current():
    assert catalogue_page.PAGE.read_text(encoding="utf-8") == catalogue_page.page(), "python -m tools.catalogue_page"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    links = {
        page: {
            (page.parent / target).resolve() for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8"))
        }
        for page in (ROOT / "README.md", *pages)
    }
    assert not [(page.name, target) for page in links for target in links[page] if not target.exists()]
    assert {page.resolve() for page in pages} <= links[ROOT / "README.md"]
