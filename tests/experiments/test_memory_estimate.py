import pytest

import fedsim
from fedsim.experiments import memory_estimate
from fedsim.experiments.prepare import prepare


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ([], None),
        (["clients.batch_size=900", "clients.count=1", "data.max_records=1000"], "batch_size"),
        (["clients.batch_size=900", "data.max_records=3000", "defenses=dp_sgd"], None),
        (["clients.count=100", "strategy=fedmedian"], "lower clients.count"),
        (["engine=processes"], "engine: local"),
    ],
)
def test_a_run_that_may_not_fit_is_told_what_to_change(overrides, advice, monkeypatch, caplog):
    monkeypatch.setattr(memory_estimate, "available", lambda: 2e9)
    prepare(fedsim.load_config({}, overrides))
    assert advice in caplog.text if advice else not caplog.text
