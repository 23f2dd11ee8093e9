import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_cells():
    """Write no cell's own report."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.experiments.run.write_report", lambda *_: None)
        yield
