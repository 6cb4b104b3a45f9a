import fnmatch

from tests.cases import CASES
from tests.commands import target_page
from tests.targets import limits


def test_the_page_is_current():
    assert target_page.PAGE.read_text(encoding="utf-8") == target_page.page(), "python -m tests.commands.target_page"


def test_every_limit_names_a_row():
    patterns = [row for x in limits.LIMITS for row in x.rows.split()]
    assert not [pattern for pattern in patterns if not fnmatch.filter([case.name for case in CASES], pattern)]
