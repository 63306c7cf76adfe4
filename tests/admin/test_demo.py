import json
import subprocess

from tests.support.host import BIN
from tests.support.server import PROJECT


def test_the_demo_needs_nothing_and_each_command_that_it_prints_works(host):
    done = host.run("gpu-accounting", "demo", "--directory", "my demo", PATH="/nonexistent", LANG="C.UTF-8")
    assert (done.returncode, done.stderr) == (0, "")
    assert "simulated" in done.stdout

    commands = [line for line in done.stdout.splitlines() if line.startswith(f"{BIN}/gpu-report ")]
    outputs = [
        subprocess.check_output(["/bin/sh", "-c", command], env={}, cwd=host.directory, text=True)
        for command in commands
    ]
    wanted = [
        "PID",
        '"jobs"',
        "run 2 of 2",
        "Job 1236_2",
        "n2 has not reported",
        "records of some processes were",
        "1236_[x4]",
        "CO2",
        "",
    ]
    assert [words in output for words, output in zip(wanted, outputs)] == [True] * len(wanted)

    assert "<svg" in (host.directory / "gpu.html").read_text()
    [run] = json.loads(outputs[1])["jobs"]
    # Three GPUs from 2 % into the run at 93, 88 and 14 %, and one more process at 9 % for 60 % of it.
    assert run["utilization"] == round((0.98 * (93 + 88 + 14) + 0.6 * 9) / 4, 2)

    table = done.stdout[done.stdout.index("Node ") : done.stdout.index("\n\nTry these")]
    assert table in (PROJECT / "README.md").read_text(encoding="utf-8")


def test_the_demo_writes_over_nothing(host):
    done = host.run("gpu-accounting", "demo", "--directory", host.directory)
    assert (done.returncode, "is not empty" in done.stderr) == (2, True)
