"""A short round of the drill that benchmarks/faults.py runs in full."""

import pytest

from support.drill import Drill


@pytest.fixture(scope="module")
def drill(tmp_path_factory, minio):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio.environment.items():
            patch.setenv(name, value)
        yield Drill(tmp_path_factory.mktemp("drill"), minio.new_bucket())


@pytest.mark.parametrize(
    ("exercise", "trials"),
    [
        ("kill_updates", 2),
        ("kill_runs", 2),
        ("race_updates", 1),
        ("fill_the_disk", 3),
        ("spoil_the_network", 3),
    ],
)
def test_nothing_is_lost_and_nothing_passes_falsely(drill, exercise, trials):
    assert getattr(drill, exercise)(trials).total() >= trials
