"""The selftest's verdicts, from saved readings; and its options."""

import json
from pathlib import Path

import pytest

from gpu_accounting.admin.selftest import allocation, checks, job, recording, view, workers
from gpu_accounting.cli import common, selftest
from gpu_accounting.report.sources.from_text import TextSource
from gpu_accounting.report.sources.source import SourceOptions
from gpu_accounting.slurm import scontrol
from gpu_accounting.system import proc

DIRECTORY = Path(__file__).parents[2] / "fixtures/selftest"
STAND_IN = DIRECTORY / "stand-in-v1.json"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["selftest", *map(str, arguments)])
        with pytest.raises(SystemExit) as done:
            common.run(selftest.command)
        return done.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.json")), ids=lambda path: path.name)
def test_every_saved_selftest_gives_the_right_figures(path):
    found = checks.replay(recording.decode(path.read_bytes()))
    assert [check for check in found if check.verdict == checks.FAILED] == []
    assert any(check.verdict == checks.OK for check in found)


def test_the_stand_ins_file_says_what_it_is_and_is_read_whole(command):
    status, output, _ = command("--replay", STAND_IN)
    assert (status, "not from a GPU" in output, "0 failed, 0 unchecked" in output) == (0, True, True)
    saved = recording.decode(STAND_IN.read_bytes())
    assert recording.decode(recording.encode(saved).encode()) == saved


def spoilt(title, change):
    """The figures that fail once one trial's readings are changed, and the exit status."""
    saved = recording.decode(STAND_IN.read_bytes())
    trials = [change(trial) if checks.title(trial.order) == title else trial for trial in saved.trials]
    assert trials != list(saved.trials)
    found = checks.replay(saved._replace(trials=trials))
    failed = {check.figure for check in found if check.verdict == checks.FAILED}
    return failed, view.status(found)


def after(**values):
    return lambda trial: trial._replace(
        after=trial.after._replace(**{k: v(trial) for k, v in values.items()})
    )


def records(change):
    """Change the list of the trial's own records."""

    def processes(trial):
        old = [process for process in trial.after.processes if process in trial.before.processes]
        return (*old, *change([process for process in trial.after.processes if process not in old]))

    return after(processes=processes)


def each(**values):
    return records(lambda own: [process._replace(**values) for process in own])


def samples(**values):
    return lambda trial: trial._replace(samples=tuple(one._replace(**values) for one in trial.samples))


def energy(factor):
    def counter(trial):
        start = trial.before.energy_millijoules
        return start + factor * (trial.after.energy_millijoules - start)

    return after(energy_millijoules=counter)


def first_takes_all(own):
    return [own[0]._replace(utilization=99), own[1]._replace(utilization=0)]


def with_onlooker(own):
    return [*own, own[0]._replace(pid=1, utilization=0, peak_memory_mib=0)]


@pytest.mark.parametrize(
    ("title", "change", "failed"),
    [
        ("25 % duty", each(utilization=6), {"busy"}),
        ("25 % duty", each(utilization=20), set()),
        ("0 % duty", each(utilization=15), {"busy"}),
        ("100 % duty", each(milliseconds=15), {"busy", "lifetime"}),
        ("100 % duty", each(milliseconds=15_000_000), {"lifetime"}),
        ("100 % duty", records(lambda own: []), {"busy", "lifetime"}),
        ("50 % duty", samples(utilization=100), {"sampled use"}),
        ("50 % duty", energy(0), {"energy / time"}),
        ("50 % duty", energy(1000), {"energy / time"}),
        ("50 % duty", energy(-1), {"busy", "energy / time"}),
        ("1024 MiB", each(peak_memory_mib=416), {"peak - context"}),
        ("1024 MiB", samples(memory_used_mib=416), {"used - context"}),
        ("context", each(peak_memory_mib=4000), {"peak memory", "peak - context"}),
        ("2 at once", records(first_takes_all), {"least busy", "most busy"}),
        ("2 at once", records(with_onlooker), set()),
        ("4 at once", records(lambda own: own[1:]), {"processes", "busy"}),
        ("1 s alive", each(utilization=0), set()),
        ("200 short", records(lambda own: own[:100]), {"processes kept", "truncated"}),
    ],
)
def test_each_wrong_reading_fails_its_own_check(title, change, failed):
    assert spoilt(title, change) == (failed, 1 if failed else 0)


def test_a_figure_that_the_driver_does_not_have_leaves_accounting_unchecked():
    assert spoilt("50 % duty", each(utilization=None)) == (set(), 4)


def test_a_total_of_memory_that_is_not_cudas_fails():
    saved = recording.decode(STAND_IN.read_bytes())
    first = saved.first._replace(identity=saved.first.identity._replace(memory_total_mib=81920))
    assert checks.replay(saved._replace(first=first))[0].verdict == checks.FAILED


def test_time_that_kernels_share_is_divided_between_them():
    second = 10**9
    spans = [[(0, 2 * second), (2 * second, 3 * second)], [(second, 4 * second), (9 * second, 10 * second)]]
    assert workers.fair_shares(spans) == [1 + 2 / 2, 2 / 2 + 1 + 1]


@pytest.mark.parametrize(
    ("gres", "held"),
    [
        ("gpu:a100:0(IDX:N/A),shard:(null):0(0/4,0/4)", (0, set(), 0)),
        ("gpu:a100:3(IDX:0-1,3),gpu:2080:1(IDX:5),nic:2", (4, {0, 1, 3, 5}, 0)),
        ("gpu:3g.20gb:1(IDX:2),shard:a100:3(2/4,1/4),mps:50(IDX:0)", (1, {2}, 53)),
        ("gpu:2", (2, set(), 0)),
    ],
)
def test_slurms_lists_of_gres_are_read(gres, held):
    assert allocation.held(scontrol.read_nodes(f"NodeName=n1 GresUsed={gres}")[0].used) == held


def test_without_scontrol_on_path_a_node_that_runs_jobs_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(proc, "ROOT", tmp_path)
    assert allocation.why_taken(None, []) is None
    (tmp_path / "9").mkdir()
    (tmp_path / "9/status").write_text("Name:\tslurmstepd\nUid:\t0\t0\nNSpid:\t9\n")
    assert "jobs run here" in allocation.why_taken(None, [])


@pytest.mark.parametrize(
    ("state", "stage"), [("RUNNING|Unknown", "accounting"), ("COMPLETED|1798190020", "record")]
)
def test_a_job_that_never_reaches_the_report_names_the_stage(state, stage):
    text = [
        "JobID|JobName|NodeList|AllocTRES|Start|State|End|AdminComment\n",
        f"7|{job.NAME}|n1|gres/gpu=1|1798190000|{state}|\n",
    ]
    with pytest.raises(job.StageError, match=f'stage "{stage}" failed'):
        job._await_record("7", "n1", TextSource(SourceOptions(print), text), 0, print)


def test_a_file_saved_again_by_an_editor_replays_alike(command, tmp_path):
    text = json.dumps(json.loads(STAND_IN.read_text()), indent=1).replace("\n", "\r\n")
    (tmp_path / "edited").write_bytes(text.encode("utf-8-sig"))
    assert command("--replay", tmp_path / "edited") == command("--replay", STAND_IN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is not a JSON object"),
        ('{"v": 2}', "upgrade gpu-accounting"),
        ('{"v": 1}', "facts is missing"),
    ],
)
def test_a_file_that_cannot_be_replayed_says_why(command, tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    status, _, errors = command("--replay", tmp_path / "file")
    assert (status, message in errors) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--slurm --enable-accounting", "--enable-accounting does not go with --slurm"),
        ("-p gpu", "--partition does not go with a test of this machine's GPU"),
        ("--seconds nan", "--seconds takes a number"),
        ("--gpu 0,1", "--gpu takes one index or UUID"),
        ("--save /nonexistent/saved.json", "cannot write /nonexistent/saved.json"),
    ],
)
def test_bad_options_are_refused_before_any_gpu_is_touched(command, arguments, message):
    status, output, errors = command(*arguments.split())
    assert (status, output, message in errors) == (2, "", True)
