"""Slurm 22.05 tells hooks no start time, so a record finds its run by the clock."""

import pytest

from gpu_accounting.delivery.matching import candidates
from gpu_accounting.slurm.runs import chain
from tests.support.samples import START, record, row


def fit(rows, epilog, prolog=None, follows=None, node="n1"):
    """Which of the rows, given as (start, end, state) in seconds from START, the record fits."""
    runs = chain(
        row(start=START + start, end=0 if end is None else START + end, state=state, submit=place)
        for place, (start, end, state) in enumerate(rows)
    )
    times = {"epilog_at": epilog, "prolog_at": prolog, "follows": follows}
    sample = record(node=node, **{key: START + at for key, at in times.items() if at is not None})
    return [runs.index(run) for run in candidates(sample._replace(start=None), runs)]


QUICK_REQUEUE = [(0, 10, "REQUEUED"), (10, 20, "COMPLETED")]


@pytest.mark.parametrize(
    ("rows", "times", "wanted"),
    [
        (QUICK_REQUEUE, {"epilog": 10.4, "prolog": 0.2}, [0]),
        (QUICK_REQUEUE, {"epilog": 10.4}, [0]),
        (QUICK_REQUEUE, {"epilog": 20.4, "follows": 10.4}, [1]),
        (QUICK_REQUEUE, {"epilog": 20.4, "prolog": 10.9, "follows": 10.4}, [1]),
        ([(0, 10, "REQUEUED"), (10, None, "RUNNING")], {"epilog": 10.4}, [0]),
        ([(0, 10, "REQUEUED"), (12, None, "RUNNING")], {"epilog": 20.4}, [1]),  # its end has yet to arrive
        ([(0, 10, "REQUEUED")], {"epilog": 200, "prolog": 130}, []),  # its row has yet to arrive
        ([(0, 10, "REQUEUED")], {"epilog": 20.4, "follows": 10.4}, []),
        (QUICK_REQUEUE, {"epilog": 10.9, "follows": 10.4}, []),  # a repeat of the first run's Epilog
        ([(5, 6, "COMPLETED")], {"epilog": 1.7, "prolog": 1.1}, []),  # Slurm has lost the first run's row
        ([(5, 6, "COMPLETED")], {"epilog": 1.7}, []),
        ([(3, 13, "COMPLETED")], {"epilog": 10.4, "prolog": 0.2}, [0]),  # slurmctld's clock is ahead
        ([(0, 10, "COMPLETED")], {"epilog": 10.9, "follows": 10.4}, [0]),
        ([(0, 10, "TIMEOUT")], {"epilog": 100}, [0]),  # slow to die
        ([(0, 10, "NODE_FAIL")], {"epilog": 90_000, "prolog": 0.2}, [0]),  # slurmd was down
        ([(0, 10, "COMPLETED")], {"epilog": 90_000}, []),
        ([(0, 10, "COMPLETED")], {"epilog": 10.4, "node": "n2"}, []),
        ([(-(10**8), None, "RUNNING"), (0, 10, "COMPLETED")], {"epilog": 10.4}, [1]),  # a runaway row
    ],
)
def test_a_record_fits_its_own_run_or_none(rows, times, wanted):
    assert fit(rows, **times) == wanted
