"""What two snapshots prove, in the cases that take longer to stage than a test should."""

import pytest

from gpu_accounting.core.measure import measure_node
from gpu_accounting.node.harvest import harvest
from gpu_accounting.node.snapshot import Snapshot

from .support.samples import END, START, gpu, identity, process, record, run


def snapshot(at, *processes, joules=0, **fields):
    return Snapshot(identity(), at, processes, energy_millijoules=joules * 1000, power_watts=60)._replace(
        **fields
    )


@pytest.mark.parametrize(
    ("watts", "processes", "notes"), [(62, (), set()), (135, (), set()), (250, None, {"cleared"})]
)
def test_where_every_epilog_clears_the_power_drawn_tells_a_used_gpu_from_an_idle_one(watts, processes, notes):
    # The bar is 60 W at rest and a fifth of the 400 W limit.
    found = harvest(snapshot(END, joules=watts * 1000), snapshot(START), None, START)
    assert (found.processes, found.notes, found.energy_millijoules) == (processes, notes, watts * 10**6)


def test_a_surviving_older_record_proves_an_idle_gpu_whatever_it_drew():
    old = process(begins=-2000)
    assert harvest(snapshot(END, old, joules=250_000), snapshot(START, old), None, START).processes == ()


def test_an_epilog_alone_doubts_an_empty_list_only_after_records_have_vanished():
    previous = snapshot(START - 10, process(begins=-2000, pid=1))
    assert "cleared" in harvest(snapshot(END), None, previous, START).notes
    assert harvest(snapshot(END, process(pid=2)), None, previous, START).processes == (process(pid=2),)


def test_a_process_that_outlived_the_prolog_proves_nothing_about_eviction():
    old = process(begins=-10, pid=1)
    own = [process(pid=pid, seconds=1) for pid in range(2, 129)]
    assert harvest(snapshot(END, *own, old), snapshot(START, old, running={1}), None, START).notes == {
        "truncated"
    }


def test_on_22_05_an_older_record_among_128_shows_at_delivery_that_none_is_missing():
    own = [process(pid=pid, seconds=1) for pid in range(2, 129)]
    found = harvest(snapshot(END, process(begins=-2000, pid=1), *own), None, None, None)
    assert "truncated" in found.notes
    [measured] = measure_node(record(found), run()).gpus
    assert (measured.process_count, measured.totals.notes) == (127, {"no_prolog"})


def test_with_the_nodes_clock_unknown_a_process_from_just_before_the_start_is_not_dropped_as_anothers():
    behind = record(gpu(process(90, begins=-30), unfiltered=True))
    assert measure_node(behind, run(), -30).totals.utilization == 90
    assert measure_node(behind, run(), None).totals.utilization is None
    earlier = record(gpu(process(90, begins=-30, seconds=29), process(40), unfiltered=True))
    assert measure_node(earlier, run(), None).totals.utilization == 40


@pytest.mark.parametrize(
    ("begins", "seconds", "own", "doubtful"),
    [
        (0.1, 1, 1, False),
        (-0.5, 100, 1, False),
        (-0.5, 1.2, 0, False),
        (-2, 100, 0, False),
        (0.1, 0.5, 0, True),
    ],
)
@pytest.mark.parametrize("start", [START, None], ids=["on the node", "at delivery"])
def test_an_epilog_alone_takes_only_what_cannot_be_the_last_jobs(start, begins, seconds, own, doubtful):
    found = harvest(snapshot(END, process(begins=begins, seconds=seconds)), None, None, start)
    [measured] = measure_node(record(found), run()).gpus
    assert (measured.process_count, "truncated" in measured.totals.notes) == (own, doubtful)
