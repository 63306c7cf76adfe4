"""What the cluster consists of: its hosts, their GPUs, and the files in /etc/slurm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import Template
from uuid import NAMESPACE_OID, uuid5

from .gpus import Gpu
from .images import RELEASES

CONF = Path(__file__).with_name("conf")
PROJECT = Path(__file__).resolve().parents[2]

NODES = ("n1", "n2")
HOSTS = ("ctl", *NODES)
DATABASE = "slurm_acct_db"
WRITER_PASSWORD = "harness-writer-password"

A100 = Gpu()
T4 = Gpu(name="Tesla T4", memory_mib=15360, power_limit_watts=70, idle_watts=10, mig_capable=False, speed=1)

# Each GPU's model and minor number, in NVML order. conf/slurm.conf and conf/gres.conf must agree.
_FITTED = {
    "ctl": [],
    "n1": [(A100, 2), (A100, 3), (A100, 0), (A100, 1)],
    "n2": [(T4, 0), (T4, 1), (A100, 2), (A100, 3)],
}


def gpus(host: str) -> list[Gpu]:
    """A host's GPUs, which are the same in every cluster."""
    identities = (uuid5(NAMESPACE_OID, f"{host}/{minor}") for _, minor in _FITTED[host])
    return [
        replace(model, minor=minor, uuid=f"GPU-{identity}", serial=str(identity.int)[:13])
        for (model, minor), identity in zip(_FITTED[host], identities)
    ]


def address(host: str) -> str:
    words = (CONF / "hosts").read_text().split()
    return words[words.index(host) - 1]


def extended(name: str, lines: Sequence[str]) -> str:
    """A file of conf/ with more lines. Of two settings of one key, the later wins."""
    return (CONF / name).read_text() + "".join(f"{line}\n" for line in lines)


def project_file(path: str, cluster: str) -> str:
    """One of the project's examples, with its placeholders filled in as an admin would."""
    text = (PROJECT / path).read_text().replace("/opt/gpu-accounting/bin/", "/usr/bin/")
    text = text.replace("/etc/gpu-accounting/", "/usr/bin/")  # `install` has not run on the harness's hosts
    return text.replace("mycluster", cluster).replace("dbhost", "ctl").replace("CHANGE-ME", WRITER_PASSWORD)


def write_etc(
    directory: Path,
    *,
    slurm: str,
    name: str,
    bare: bool,
    slurm_conf: Sequence[str],
    slurmdbd_conf: Sequence[str],
    files: Mapping[str, str],
) -> None:
    def filled(text: str) -> str:
        return Template(text).safe_substitute(name=name, cgroup_plugin=RELEASES[slurm].cgroup_plugin)

    ours = {
        "hooks.conf": project_file("slurm/hooks.conf", name),
        "record_gpu_usage.conf": project_file("etc/record_gpu_usage.conf", name),
    }
    hooks = [] if bare else ["Include /etc/slurm/hooks.conf"]
    contents = {
        "slurm.conf": filled(extended("slurm.conf", [*hooks, *slurm_conf])),
        "slurmdbd.conf": extended("slurmdbd.conf", slurmdbd_conf),
        "gres.conf": (CONF / "gres.conf").read_text(),
        "cgroup.conf": filled((CONF / "cgroup.conf").read_text()),
        **({} if bare else ours),
        **files,
    }
    directory.mkdir()
    directory.chmod(0o755)
    for file, text in contents.items():
        (directory / file).write_text(text)
        public = 0o755 if text.startswith("#!") else 0o644
        (directory / file).chmod(0o600 if file in ("slurmdbd.conf", "record_gpu_usage.conf") else public)
