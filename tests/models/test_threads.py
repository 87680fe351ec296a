import os
import sys

import pytest

from text_env.models import threads


@pytest.mark.parametrize(
    ("percents", "variables", "expected"),
    [
        ([10, 0, 0, 0], {}, None),
        ([100, 100, 0, 0], {}, None),  # Two cores of four are free, and there are two threads.
        ([100, 100, 100, 0], {}, "passive"),
        ([100] * 4, {"OMP_WAIT_POLICY": "active"}, "active"),
        ([100] * 4, {"LOCAL_WORLD_SIZE": "2"}, None),
    ],
)
def test_threads_sleep_only_if_other_programs_take_their_cores(percents, variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 2)
    monkeypatch.setattr(threads.psutil, "cpu_percent", lambda *_, percpu: percents)
    threads.choose_wait_policy()
    assert os.environ.get("OMP_WAIT_POLICY") == expected
