import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_accounting.model.measure import measure_gpu, measure_node
from gpu_accounting.model.metrics import add
from gpu_accounting.model.usage import Usage
from tests.support.samples import START, gpu, process, record, run


def totals(*processes, seconds=1000):
    return measure_gpu(gpu(*processes), seconds * 1000).totals


@pytest.mark.parametrize(
    ("processes", "busy_seconds"),
    [
        ([], 0),
        ([process(80, seconds=500)], 400),
        ([process(50, seconds=400), process(25, begins=600, seconds=400)], 200 + 100),
        ([process(40, seconds=500), process(50, seconds=500)], 200 + 250),
        ([process(51, seconds=200), process(51, seconds=200)], 200),  # the union of their lives
        ([process(100, seconds=1200)], 1000),  # the run
    ],
)
def test_busy_time_is_utilisation_times_lifetime_within_its_bounds(processes, busy_seconds):
    found = totals(*processes)
    assert (found.busy_ms, found.measured_ms, found.utilization) == (
        busy_seconds * 1000,
        10**6,
        busy_seconds / 10,
    )


@pytest.mark.parametrize(
    ("processes", "peak", "upper"),
    [
        ([], 0, 0),
        ([process(mib=100, seconds=500), process(mib=300, begins=500, seconds=500)], 300, 300),
        ([process(mib=100), process(mib=300, seconds=10), process(mib=250, begins=20, seconds=10)], 300, 400),
        ([process(mib=30_000), process(mib=30_000)], 30_000, 40_960),  # no more than the GPU has
        ([process(mib=700, seconds=0)], 700, 700),
    ],
)
def test_peak_memory_is_the_largest_process_and_its_bound_the_largest_overlap(processes, peak, upper):
    assert (totals(*processes).peak_memory_mib, totals(*processes).peak_memory_upper_mib) == (peak, upper)


def test_more_work_than_fits_into_the_processes_lives_is_not_taken_for_idle_time():
    # As when the clock is set back between two processes that ran in turn.
    found = totals(process(100, seconds=500), process(100, seconds=500, pid=101))
    assert (found.busy_ms, found.measured_ms) == (500_000, 500_000)


def test_rounding_gives_busy_time_an_upper_end_and_takes_nothing_from_the_measured_time():
    found = totals(process(10), *(process(0, pid=pid) for pid in range(20)))
    assert (found.busy_ms, found.busy_upper_ms, found.measured_ms) == (100_000, 310_000, 10**6)


def test_over_32_processes_at_once_leave_use_unknown_unless_the_driver_gives_exact_figures():
    crowd = [process(0, pid=pid, mib=300) for pid in range(100)]
    assert (totals(*crowd).utilization, totals(*crowd).notes) == (None, {"many_processes"})
    assert totals(*crowd[:32]).utilization == 0
    exact = totals(*(one._replace(exact_utilization=0.9) for one in crowd))
    assert (exact.utilization, exact.busy_upper_ms, exact.notes) == (90, 900_000, set())


def test_a_peak_of_0_for_a_process_that_worked_is_unknown():
    assert totals(process(99, mib=0), process(0, mib=0)).peak_memory_mib is None
    assert totals(process(0, mib=0)).peak_memory_mib == 0
    beside = totals(process(50, mib=0), process(40, mib=700))
    assert (beside.peak_memory_mib, beside.peak_memory_upper_mib) == (700, 40_960)


def test_the_life_of_a_process_without_a_utilisation_is_not_measured():
    none = totals(process(None, mib=None))
    assert (none.utilization, none.measured_ms, none.peak_memory_mib, none.notes) == (
        None,
        0,
        None,
        {"unsupported"},
    )
    some = totals(process(None, seconds=400), process(30, begins=400, seconds=600))
    assert (some.utilization, some.measured_ms, some.notes) == (30, 600_000, {"unsupported", "truncated"})


def test_an_unknown_gpu_stays_out_of_both_sides_of_the_ratio():
    unknown = gpu(index=1, processes=None, energy_millijoules=None, notes=frozenset({"timeout"}))
    found = measure_node(record(gpu(process(80)), unknown), run(gpus=2)).totals
    assert (found.gpu_ms, found.measured_ms, found.utilization, found.energy_joules) == (
        2 * 10**6,
        10**6,
        80,
        100_000,
    )


def test_groups_are_weighted_by_gpu_seconds():
    assert add([totals(process(100, seconds=100), seconds=100), totals(seconds=900)]).utilization == 10


def test_a_run_of_no_time_has_no_utilisation():
    instant = run(end=START)
    found = Usage().merge(instant, measure_node(record(gpu(process())), instant)).totals(instant)
    assert (found.gpu_ms, found.busy_ms, found.utilization) == (0, 0, None)


def test_a_little_use_does_not_round_to_none():
    assert totals(process(100, seconds=1), seconds=30 * 86400).utilization == 0.00004


@given(
    st.lists(
        st.builds(
            process,
            st.integers(0, 100),
            begins=st.integers(0, 999),
            seconds=st.integers(0, 2000),
            mib=st.integers(1, 40960),
        )
    )
)
def test_figures_stay_within_their_bounds_in_any_order(processes):
    found = totals(*processes)
    assert 0 <= (found.busy_ms or 0) <= (found.busy_upper_ms or 0) <= found.measured_ms <= 10**6
    assert found.peak_memory_mib <= found.peak_memory_upper_mib <= 40960
    assert found == totals(*reversed(processes))
