import re
from pathlib import Path

import pytest

from tests.support.programs import ALL_INSTALLED, need, needs


@pytest.mark.parametrize(("setting", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_program_is_named_and_fails_only_where_all_are_installed(monkeypatch, setting, outcome):
    monkeypatch.setenv(ALL_INSTALLED, setting)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=r"installed: absent$") as raised:
        need("sh", "absent")
    assert raised.type is outcome.Exception
    assert needs("sh", "absent").args == (outcome is pytest.skip,)
    assert needs("sh").args == (False,)


def test_no_test_looks_for_a_program_by_itself():
    sources = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"shutil\.which", path.read_text("utf-8"))] == [
        "programs.py"
    ]
