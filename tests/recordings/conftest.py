import pytest


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    """Make an empty folder the working one."""
    monkeypatch.chdir(tmp_path)
