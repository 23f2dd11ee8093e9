from fedsim.cli import pace


def test_time_left_goes_by_the_parts_done_since_the_start(monkeypatch):
    clock = iter([0, 5, 60, 100, 120, 130])
    monkeypatch.setattr(pace.time, "monotonic", lambda: next(clock))
    left = pace.Pace().left
    shown = [left(done, 20) for done in (10, 10, 11, 11, 19, 20)]
    assert shown == ["", "", *[" (about 9 min left)"] * 2, " (about 15 s left)", ""]
