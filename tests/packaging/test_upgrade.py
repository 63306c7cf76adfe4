"""Installing over what a site has, upgrading while hooks run, and removing."""

import contextlib
import re
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.cluster import Cluster
from harness.standin import Gpu, loads

from gpu_accounting import __version__
from gpu_accounting.system.rootfs import RootFs
from packager.runtime import removal
from tests.support.host import wait_until
from tests.support.image import HOOK, Image
from tests.support.jobs import drained, reported
from tests.support.release import SLURM
from tests.support.scratch import ScratchRoot
from tests.support.server import PROJECT

pytestmark = pytest.mark.xdist_group("upgrade")

CONFIG = "/etc/slurm/record_gpu_usage.conf"
NEWER = f"{__version__}.1"


@pytest.fixture(scope="module")
def newer(wheel, deb, rpm, tmp_path_factory):
    """A later version in both formats. Two modules that are imported late have moved, so a mixture fails."""
    directory = tmp_path_factory.mktemp("newer")

    def changed(text):
        return re.sub(r"(node[./]survey|store[./]flush)\b", r"\1_moved", text)

    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(directory / "new.whl", "w") as new:
        for name in old.namelist():
            text = changed(old.read(name).decode())
            if name.endswith(("/METADATA", "gpu_accounting/__init__.py")):
                text = text.replace(__version__, NEWER)
            new.writestr(changed(name), text)
    packager = [sys.executable, "-m", "packager", "deb", "rpm", "--outdir", directory, "--wheel"]
    subprocess.run([*packager, directory / "new.whl"], check=True, cwd=PROJECT)
    return {suffix: next(directory.glob(f"*{suffix}")) for suffix in (".deb", ".rpm")}


@pytest.fixture(params=[".deb", ".rpm"])
def root(request, deb, rpm, can_run_cluster, tmp_path_factory):
    package = deb if request.param == ".deb" else rpm
    with contextlib.closing(ScratchRoot(package, tmp_path_factory.getbasetemp())) as made:
        yield made


def test_a_site_keeps_its_files_and_its_records_from_installation_to_removal(root, newer, node, tmp_path):
    scripts = dict.fromkeys([removal.HOOK, "/usr/bin/gpu2csv"], "#!/bin/sh\n# theirs\n")
    theirs = {CONFIG: "[DATABASE]\nhost = theirs\n", **scripts}
    for name, text in theirs.items():
        root.path(name).write_text(text)
    listing = "find /usr/bin /usr/lib /usr/share -maxdepth 3 -iname '*gpu*'; find /etc/slurm"
    before = set(root.run(listing).split())
    assert "kept as /usr/bin/record_gpu_usage.orig" in root.install()

    # It stands for a watcher or a flush, which imports a module long after it started.
    program = "import sys; print(flush=True); input(); import gpu_accounting.delivery.flush; print('whole')"
    old = subprocess.Popen(
        [*root.enter, "gpu-accounting-python", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    old.stdout.readline()

    driver = node.fit(Gpu(accounting=True))
    node.configure(node="deadline = 45")
    front = tmp_path / "front"
    front.write_text(f"#!/bin/sh\nexec {' '.join(root.enter)} /usr/bin/record_gpu_usage\n")
    front.chmod(0o755)
    jobs = 0
    with ThreadPoolExecutor() as pool:
        upgrades = pool.submit(lambda: [root.install(newer[root.package.suffix]) for _ in range(2)])
        while not upgrades.done():
            jobs += 1
            node.hook("prolog", job_id=jobs, front=front)
            driver.add_process(0, pid=1000 + jobs, milliseconds=10, utilization=50, peak_memory_mib=1)
            node.hook("epilog", job_id=jobs, front=front)
    assert ".orig" not in "".join(upgrades.result())
    assert node.log() == ""
    assert jobs > 1
    assert {record.job_id: [p.pid for p in record.gpus[0].processes] for record in node.records()} == {
        job: [1000 + job] for job in range(1, jobs + 1)
    }
    assert old.communicate("\n")[0] == "whole\n"

    # Now nothing holds the first release, and only the last two stay.
    assert len(list(root.path("/usr/lib/gpu-accounting/releases").iterdir())) == 3
    if root.package.suffix == ".deb":  # as a new Python does
        root.run("dpkg-trigger --no-await /usr/bin/python3; dpkg --triggers-only --pending")
    else:
        root.install(newer[".rpm"])
    assert len(list(root.path("/usr/lib/gpu-accounting/releases").iterdir())) == 2
    assert root.run("gpu-report --version") == f"gpu-report {NEWER}\n"
    assert root.run("find /usr/lib/gpu-accounting/ -path '*/node/survey.*'") == ""

    root.path("/etc/slurm/slurm.conf").write_text("Epilog=/usr/bin/record_gpu_usage\n")
    assert "still run by Epilog=/usr/bin/record_gpu_usage in /etc/slurm/slurm.conf" in root.remove()
    after = set(root.run(listing).split())
    assert after ^ before == {"/etc/slurm/slurm.conf", *scripts, *(f"{name}.orig" for name in scripts)}
    assert root.path(CONFIG).read_text() == theirs[CONFIG]
    assert {name: root.path(f"{name}.orig").read_text() for name in scripts} == scripts


def test_jobs_that_run_through_an_upgrade_are_delivered_and_removal_spares_the_node(
    deb, newer, can_run_cluster
):
    load = "gpu-load --seconds 0.2 --utilization 50 --memory 64"
    with Cluster(SLURM, deb=deb) as cluster:
        config = cluster.path("ctl", CONFIG)
        settings = config.read_text().replace("# deadline = 5", "deadline = 60")
        config.write_text(settings)
        shutil.copy(newer[".deb"], cluster.path("ctl", "/shared/newer.deb"))
        script = f"{load}; until [ -e upgraded ]; do sleep 0.1; done"
        jobs = [cluster.sbatch("--gres=gpu:1", "-wn1", script=script)]
        wait_until(lambda: loads(cluster.output(jobs[0])), "the first job's load")
        with ThreadPoolExecutor() as pool:
            upgrade = pool.submit(cluster.run, "n1", "dpkg --install newer.deb && touch upgraded")
            while not upgrade.done():
                jobs.append(cluster.sbatch("--gres=gpu:1", "-wn1", script=load))
                cluster.wait(jobs[-1])
        upgrade.result()
        for job in jobs:
            [run] = reported(cluster, job)
            assert ([p["seconds"] for p in run["gpus"][0]["processes"]], run["notes"]) == ([0.2], [])
        assert config.read_text() == settings
        assert not cluster.path("n1", "/var/spool/gpu-accounting/gpu-accounting.log").exists()

        cluster.run("ctl", "scontrol reconfigure")  # after which Debian's slurmd has another name
        name = "slurmd" if SLURM == "22.05" else "slurmd-wlm"  # 22.05 does not start itself anew
        cluster.run("n1", f"until grep -sqx {name} /proc/[0-9]*/comm; do sleep 0.1; done")
        refused = cluster.run("n1", "dpkg --remove gpu-accounting", check=False)
        assert refused.returncode and "the next job could drain this node" in refused.stderr
        assert cluster.run("n1", "record_gpu_usage --version").stdout == f"record_gpu_usage {NEWER}\n"
        assert drained(cluster) == {}
        # No slurmd runs here. Nor does the hook, which leaves only the warning.
        assert "is still run by Prolog=" in cluster.run("ctl", "dpkg --remove gpu-accounting").stderr
        assert not cluster.path("ctl", "/usr/lib/gpu-accounting").exists()
        # Nor does a broken Python keep a package from being removed.
        broken = cluster.run("n2", "ln -sf /bin/false /usr/bin/python3; dpkg --remove gpu-accounting")
        assert "make sure that slurm.conf no longer names" in broken.stderr


@pytest.mark.parametrize(
    ("line", "script", "found"),
    [
        ("Epilog={front}", "", True),
        ("#Epilog={front}", "", False),
        ("include more.conf", "", True),
        ("prolog={here}/hooks.d/*", "", True),
        ("Epilog={here}/site.sh", "cleanup\n/usr/bin/record_gpu_usage || true", True),
        ("Epilog=site.sh", "exec record_gpu_usage", True),
        ("Epilog=site.sh", "# /usr/bin/record_gpu_usage", False),
        ("Epilog=site.sh", "/opt/iu/bin/record_gpu_usage", False),
        ("Epilog=site.sh", "cat /etc/slurm/record_gpu_usage.conf", False),
        ("Epilog=site.sh", "/etc/slurm/inner.sh", True),
        ("Epilog=site.sh", HOOK, False),
        ("Epilog=link-to-installs", "", False),
        ("Epilog={here}/absent", "", False),
    ],
)
def test_removal_finds_the_hook_however_slurm_reaches_it(tmp_path, monkeypatch, capfd, line, script, found):
    image = Image(tmp_path, monkeypatch, capfd)
    image.install("--hook-only")
    image.write("/etc/slurm/site.sh", f"#!/bin/sh\n{script}\n", 0o755)
    image.write("/etc/slurm/inner.sh", f"#!/bin/sh\n{removal.HOOK}\n", 0o755)
    image.write("/etc/slurm/more.conf", f"Prolog={removal.HOOK}\n")
    image.write("/etc/slurm/slurm.conf", line.format(front=removal.HOOK, here="/etc/slurm"))
    (image / "/etc/slurm/hooks.d").mkdir()
    (image / "/etc/slurm/hooks.d/50-gpu").symlink_to(removal.HOOK)
    (image / "/etc/slurm/link-to-installs").symlink_to(HOOK)
    assert len(removal.lines_that_run_us(RootFs(tmp_path), {})) == found
