import pytest
from matplotlib.figure import Figure


@pytest.fixture
def blank_charts(monkeypatch):
    """Leave charts unrendered, which is most of a small run's time. Shared runs have real ones."""
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **_: file.write("<svg></svg>"))


@pytest.fixture(scope="session")
def run_narrow(run_small, narrow_folder):
    """For attacks that need no width."""
    return lambda *overrides: run_small(f"model.name={narrow_folder}", *overrides)
