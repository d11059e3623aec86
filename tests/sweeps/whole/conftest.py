import pytest

from support.sweeps import write_project


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(home := tmp_path_factory.mktemp("s"))
    write_project()
    return home
