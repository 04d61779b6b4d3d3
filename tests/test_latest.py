"""The note through which a command finds what the one before wrote."""

from pathlib import Path

import pytest

from thinktrim.errors import UserError
from thinktrim.store import latest


@pytest.mark.parametrize("content", ["", '{"sweep": ', "7"])
def test_a_damaged_note_is_refused_by_name(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    Path(latest.NOTE).write_text(content)
    with pytest.raises(UserError, match=r"\.thinktrim\.json is damaged; delete it"):
        latest.recall("sweep")
