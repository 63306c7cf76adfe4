"""`gpu-accounting run`, on the stand-in library."""

import signal
import subprocess

import pytest
from harness.standin import Gpu

from tests.support.host import BIN, wait_until


def load(node, *options, seconds=0.5):
    return [
        node.built / "gpu-load",
        "--seconds",
        str(seconds),
        "--utilization",
        "80",
        "--memory",
        "2048",
        *options,
    ]


def rows(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines() if "A100" in line]


def test_it_prints_the_table_and_changes_nothing_on_a_gpu(node):
    driver = node.fit(Gpu(accounting=True), Gpu(accounting=True))
    done = node.run("gpu-accounting", "run", "--processes", "--", *load(node, "--gpu", "1"))
    assert (done.returncode, done.stderr) == (0, "")
    unused, used = rows(done)
    assert "0 % 0 of 40.0 GiB" in unused
    assert "2.0 of 40.0 GiB" in used
    assert "00:00:00 80 % 0 % 2048 MiB" in " ".join(done.stdout.split())
    assert [call for call in driver.calls() if "Set" in call or "Clear" in call] == []


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -TERM $$", 143)])
def test_it_exits_as_the_command_did(node, script, status):
    node.fit(Gpu(accounting=True))
    done = node.run("gpu-accounting", "run", "sh", "-c", script)
    assert (done.returncode, f"FAILED (exit status {status})" in done.stdout) == (status, True)


def test_with_accounting_off_it_says_so_and_still_gives_the_energy(node):
    driver = node.fit(Gpu())
    done = node.run("gpu-accounting", "run", "--", *load(node))
    assert "--enable-accounting" in done.stderr
    assert "unknown unknown of 40.0 GiB" in rows(done)[0]
    assert rows(done)[0].endswith(" J")
    assert not driver.accounting(0)


def test_enable_accounting_restores_each_gpus_mode_even_when_it_is_terminated(node):
    driver = node.fit(Gpu(), Gpu(accounting=True))
    command = [BIN / "gpu-accounting", "run", "--enable-accounting", "--", *load(node, seconds=60)]
    with subprocess.Popen(command, env=node.environment, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline().startswith('{"pid"')
        wait_until(lambda: driver.accounting(0), "the mode")
        child.send_signal(signal.SIGTERM)
        assert "2.0 of 40.0 GiB" in child.stdout.read()
    assert (child.returncode, driver.accounting(0), driver.accounting(1)) == (143, False, True)


def test_inside_a_jobs_cgroup_it_measures_the_gpu_that_is_renumbered_0(node):
    driver = node.fit(Gpu(accounting=True, minor=3))  # the only one that NVML shows there
    for visible in ("0", driver.gpus[0].uuid[:10]):
        done = node.run(
            "gpu-accounting", "run", *load(node), CUDA_VISIBLE_DEVICES=visible, SLURM_JOB_GPUS="3"
        )
        assert "2.0 of 40.0 GiB" in rows(done)[0]


def test_somebody_elses_process_is_not_the_commands(node):
    node.fit(Gpu(accounting=True))
    command = [BIN / "gpu-accounting", "run", "--", "sh", "-c", "echo; read _"]
    with subprocess.Popen(command, env=node.environment, stdin=-1, stdout=-1, text=True) as child:
        child.stdout.readline()
        subprocess.run(load(node, seconds=2), env=node.environment, check=True, capture_output=True)
        output = child.communicate("\n")[0]
    assert "unknown unknown of 40.0 GiB unknown" in " ".join(output.split())
    assert "the GPU was shared" in output


def test_without_a_driver_or_a_command_it_says_so_in_one_line(node):
    driver = node.fit(Gpu(accounting=True))
    done = node.run("gpu-accounting", "run", "no-such-program")
    assert (done.returncode, done.stderr.count("\n"), "cannot run no-such-program" in done.stderr) == (
        127,
        1,
        True,
    )

    driver.fail("nvmlInit", 9)
    done = node.run("gpu-accounting", "run", "touch", "ran")
    assert (done.returncode, done.stderr.count("\n"), "Driver Not Loaded" in done.stderr) == (3, 1, True)
    assert not (node.directory / "ran").exists()
