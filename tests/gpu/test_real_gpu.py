"""On a real GPU (`make test-gpu`), beside nvidia-smi. These change no setting."""

import subprocess
import time

import pytest

from tests.support.host import BIN
from tests.support.server import PROJECT

pytestmark = pytest.mark.gpu


def nvidia_smi(*fields):
    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip().split(", ")


def test_the_hooks_see_the_gpu_that_nvidia_smi_sees(host):
    fields = ("uuid", "name", "memory.total", "enforced.power.limit", "accounting.mode")
    uuid, name, memory_mib, limit_watts, mode = nvidia_smi(*fields)
    host.configure(node="enable_accounting = no\ndeadline = 30")
    host.hook("prolog", gpus=uuid)
    time.sleep(3)
    host.hook("epilog", gpus=uuid)

    [record] = host.records()
    [gpu] = record.gpus
    assert (gpu.identity.uuid, gpu.identity.name, gpu.identity.memory_total_mib) == (
        uuid,
        name,
        int(memory_mib),
    )
    assert gpu.identity.power_limit_watts == round(float(limit_watts))
    assert (
        1 < gpu.energy_millijoules / 1000 / (record.epilog_at - record.prolog_at) < 1.2 * float(limit_watts)
    )
    assert ("accounting_off" in gpu.notes) == (mode == "Disabled")
    assert nvidia_smi("accounting.mode") == [mode]


def test_run_measures_a_command(host):
    uuid, memory_mib = nvidia_smi("uuid", "memory.total")
    done = host.run("gpu-accounting", "run", "sleep", "1", CUDA_VISIBLE_DEVICES=uuid)
    assert (done.returncode, f"of {int(memory_mib) / 1024:.1f} GiB" in done.stdout) == (0, True)


def test_the_selftest_finds_no_wrong_figure(capsys):
    """With accounting off, it checks the rest. The readings are kept for tests/fixtures/selftest."""
    settings = [
        "nvidia-smi",
        "--query-gpu=accounting.mode,persistence_mode,compute_mode",
        "--format=csv,noheader",
    ]
    before = subprocess.check_output(settings, text=True)
    saved = PROJECT / "build/selftest.json"
    saved.parent.mkdir(exist_ok=True)
    done = subprocess.run(
        [BIN / "gpu-accounting", "selftest", "--save", saved], capture_output=True, text=True
    )
    with capsys.disabled():
        print(f"\n{done.stdout}{done.stderr}The readings are in {saved}.")
    all_on = all(line.startswith("Enabled") for line in before.splitlines())
    assert done.returncode in ((0,) if all_on else (0, 4))
    assert subprocess.check_output(settings, text=True) == before
