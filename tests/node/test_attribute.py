"""What two snapshots prove, in the cases that take longer to stage than a test should."""

import pytest

from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.node.attribute import HookSnapshots, harvest, harvest_all
from tests.support.samples import END, START, gpu, identity, process, record, run


def snapshot(at, *processes, joules=0, **fields):
    return Snapshot(identity(), at, processes, energy_millijoules=joules * 1000, power_watts=60)._replace(
        **fields
    )


OLD = process(begins=-2000, pid=1)


def drawing(watts, *processes, before=(), **fields):
    """A run of 1,000 s on a card that rests at 60 W of 400."""
    now = snapshot(END, *processes, joules=watts * 1000, **fields)
    return harvest(now, snapshot(START, *before), None, START)


@pytest.mark.parametrize(
    ("watts", "processes", "notes"), [(60, (), set()), (70, (), set()), (128, None, {"cleared"})]
)
def test_where_every_epilog_clears_the_energy_tells_a_20_percent_job_from_an_idle_one(
    watts, processes, notes
):
    found = drawing(watts)
    assert (found.processes, found.notes, found.energy_millijoules) == (processes, notes, watts * 10**6)


def test_an_older_record_shows_an_idle_gpu_unless_the_energy_contradicts_it():
    assert drawing(90, OLD, before=[OLD]).processes == ()
    found = drawing(250, OLD, before=[OLD])
    assert (found.processes, found.notes) == (None, {"unrecorded_work"})


def test_energy_that_the_records_cannot_explain_shows_a_clearing_during_the_run():
    last = process(100, begins=900, seconds=100)
    assert drawing(60 + 34, last).processes == (last,)
    assert drawing(60 + 300, last).notes == {"cleared"}


def test_with_no_record_and_no_energy_idleness_needs_a_finished_record_on_another_of_the_runs_gpus():
    def gpus(*beside):
        unmetered = snapshot(END, energy_millijoules=None)
        readings = [
            HookSnapshots(unmetered, snapshot(START)),
            HookSnapshots(snapshot(END, *beside), snapshot(START)),
        ]
        return harvest_all(readings, START)

    assert (gpus()[0].processes, gpus()[0].notes) == (None, {"no_evidence"})
    assert gpus(process())[0].processes == ()


def test_a_card_that_is_still_warm_from_the_last_job_is_judged_by_its_lowest_draw():
    warm = snapshot(START, power_watts=183)
    assert harvest(snapshot(END, joules=62_000), warm, None, START).processes == ()
    previous = snapshot(START - 1, power_watts=183, lowest_watts=60)
    still_warm = snapshot(END, joules=90_000, power_watts=90)
    assert harvest(still_warm, warm._replace(power_watts=90), previous, START).processes is None


def test_a_counter_that_falls_by_a_millijoule_costs_the_energy_and_not_the_records():
    prolog = snapshot(START, energy_millijoules=5001)
    found = harvest(snapshot(END, process(), joules=5), prolog, None, START)
    assert (found.processes, found.energy_millijoules, found.notes) == ((process(),), None, set())


def test_energy_is_unknown_once_the_mode_was_lost_even_if_the_counter_passed_the_prologs():
    found = harvest(snapshot(START + 5, joules=55, switched_on=True), snapshot(START, joules=40), None, START)
    assert (found.energy_millijoules, found.notes) == (None, {"accounting_off"})


@pytest.mark.parametrize(("seconds", "notes"), [(10.5, set()), (500, {"shared"})])
def test_an_earlier_jobs_process_that_runs_on_makes_the_gpu_shared(seconds, notes):
    older = process(begins=-10, seconds=seconds, pid=1)
    found = harvest(
        snapshot(END, older, process(10), joules=200_000), snapshot(START, older, running={1}), None, START
    )
    assert (found.processes, found.notes, found.energy_millijoules is None) == (
        (process(10),),
        notes,
        bool(notes),
    )


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_clock_that_is_set_during_the_run_leaves_use_unknown(step):
    now = snapshot(END + step, process(100, seconds=500), joules=200_000, uptime=6000)
    found = harvest(now, snapshot(START, uptime=5000), None, START)
    assert (found.processes, found.notes, found.energy_millijoules) == (None, {"clock_step"}, 2 * 10**8)


def test_evicted_records_leave_their_stretch_unmeasured():
    # Of 1,000 processes in turn, the driver keeps the last 128.
    kept = [process(100, begins=n, seconds=1, pid=n) for n in range(872, 1000)]
    [measured] = measure_node(record(drawing(400, *kept)), run()).gpus
    assert measured.totals[2:4] == (127_000, 127_000)
    assert (measured.first_start, measured.totals.notes) == (None, {"truncated"})


def test_what_ran_after_a_reboot_is_not_the_failed_runs():
    check = process(100, begins=990, seconds=5)
    found = harvest(snapshot(END, check, uptime=30), None, None, START)
    totals = measure_node(record(found), run(state="NODE_FAIL")).totals
    assert (totals.utilization, totals.notes) == (None, {"no_prolog", "rebooted"})


def test_an_epilog_alone_doubts_an_empty_list_only_after_records_have_vanished():
    previous = snapshot(START - 10, process(begins=-2000, pid=1))
    assert "cleared" in harvest(snapshot(END), None, previous, START).notes
    assert harvest(snapshot(END, process(pid=2)), None, previous, START).processes == (process(pid=2),)


def test_a_process_that_outlived_the_prolog_proves_nothing_about_eviction():
    old = process(begins=-10, pid=1)
    own = [process(pid=pid, seconds=1) for pid in range(2, 129)]
    assert harvest(snapshot(END, *own, old), snapshot(START, old, running={1}), None, START).notes == {
        "shared",
        "truncated",
    }


def test_on_22_05_an_older_record_among_128_shows_at_delivery_that_none_is_missing():
    own = [process(pid=pid, begins=pid, seconds=1) for pid in range(2, 129)]
    found = harvest(snapshot(END, process(begins=-2000, pid=1), *own), None, None, None)
    assert "truncated" in found.notes
    [measured] = measure_node(record(found), run()).gpus
    assert (measured.process_count, measured.totals.notes) == (127, {"no_prolog"})


def test_a_process_from_just_before_the_start_is_not_dropped_as_anothers():
    behind = record(gpu(process(90, begins=-30), unfiltered=True))
    assert measure_node(behind, run(), -30).totals.utilization == 90
    assert measure_node(behind, run()).totals.utilization is None
    earlier = record(gpu(process(90, begins=-30, seconds=29), process(40), unfiltered=True))
    assert measure_node(earlier, run()).totals.utilization == 40


@pytest.mark.parametrize(
    ("begins", "seconds", "own", "doubtful"),
    [
        (0.1, 1, 1, False),
        (-0.5, 100, 1, False),
        (-0.5, 1.2, 0, False),
        (-2, 100, None, False),
        (0.1, 0.5, 0, True),
    ],
)
@pytest.mark.parametrize("start", [START, None], ids=["on the node", "at delivery"])
def test_an_epilog_alone_takes_only_what_cannot_be_the_last_jobs(start, begins, seconds, own, doubtful):
    found = harvest(snapshot(END, process(begins=begins, seconds=seconds)), None, None, start)
    [measured] = measure_node(record(found), run()).gpus
    assert (measured.process_count, "truncated" in measured.totals.notes) == (own, doubtful)


def test_a_monitor_that_lives_on_shows_nothing_about_clearing():
    now = snapshot(END, process(0, mib=0), running={100}, energy_millijoules=None)
    assert harvest(now, snapshot(START), None, START).notes == {"no_evidence"}
