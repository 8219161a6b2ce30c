"""The progress bar on the local schedulers. `test_cluster.py` has it on a cluster."""

import dask
import pytest

from pumice.dask import progress


def chain(last):
    return dask.delayed(last)(dask.delayed(abs)(dask.delayed(abs)(0)))


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_it_counts_the_tasks_of_all_computations(capsys, scheduler):
    with progress():
        assert [chain(str).compute(scheduler=scheduler) for _ in range(2)] == ["0", "0"]
    printed = capsys.readouterr()
    assert "6/6 tasks" in printed.err and not printed.out


def test_an_error_stops_it_short(capsys):
    with pytest.raises(ZeroDivisionError), progress():
        chain(lambda x: 1 / x).compute()
    assert "2/3 tasks" in capsys.readouterr().err
