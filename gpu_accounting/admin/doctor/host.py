"""The host that is examined: its configuration, what Slurm says, and so which checks apply."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gpu_accounting.admin.doctor.results import SkipError
from gpu_accounting.config import Config, load_config
from gpu_accounting.slurm import conf, hostlist, settings
from gpu_accounting.slurm.gpu_order import Layout
from gpu_accounting.slurm.gres import counts_by_type
from gpu_accounting.slurm.settings import SlurmSettings
from gpu_accounting.system import proc
from gpu_accounting.system.rootfs import RootFs

T = TypeVar("T")


class DoctorOptions(NamedTuple):
    config_path: str | None = None
    node: str | None = None
    hours: float = 24
    by_name: bool = False  # the checks were asked for one by one


@dataclass(eq=False)
class Host:
    name: str
    config: Config
    slurm: SlurmSettings
    is_node: bool | None  # None: it cannot be told, so it may be
    has_gpus: bool | None  # NVIDIA GPUs that Slurm hands out
    is_server: bool  # of slurmctld or slurmdbd
    options: DoctorOptions
    until: float  # monotonic
    # Filled only in the child that runs a check.
    opened: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def role(self) -> str:
        if self.is_node:
            kind = {True: "GPU node", False: "node without NVIDIA GPUs", None: "node"}[self.has_gpus]
        else:
            kind = "Slurm server" if self.is_server else "host" if self.is_node is None else "not a node"
        if self.config.forward_dir:
            return f"{kind}, {'collecting' if self.config.database else 'forwarding'}"
        return kind

    @property
    def has_spool(self) -> bool:
        """Whether records may pass through this host."""
        return self.has_gpus is not False or bool(self.config.forward_dir and self.config.database)

    @property
    def runs_in_job(self) -> bool:
        return self.slurm.lists("PrologFlags", "RunInJob")

    def need_slurm(self) -> SlurmSettings:
        if not self.slurm.settings:
            raise SkipError("Slurm's configuration cannot be read")
        return self.slurm

    def need_config(self) -> Config:
        """Without a file the defaults hold. With one that cannot be read, nothing is known."""
        absent = isinstance(self.config.unreadable, FileNotFoundError) and not self.options.config_path
        if self.config.unreadable and not absent:
            raise SkipError("the configuration cannot be read")
        return self.config

    def need_gpus(self) -> None:
        if self.has_gpus is False:
            raise SkipError(
                f"{self.name} {'has no NVIDIA GPUs in' if self.is_node else 'is not a node of'} Slurm"
            )


def once(function: Callable[[Host], T]) -> Callable[[Host], T]:
    """For what the checks of a group share. A failure is remembered too, so nothing slow is tried twice."""
    outcomes: dict[Host, T | Exception] = {}

    def remembered(host: Host) -> T:
        if host not in outcomes:
            try:
                outcomes[host] = function(host)
            except Exception as error:
                outcomes[host] = error
        outcome = outcomes[host]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return remembered


def describe(environment: Mapping[str, str], options: DoctorOptions, until: float) -> Host:
    slurm = settings.read(RootFs(), environment)
    path, lines = slurm.path, slurm.lines

    hostname = os.uname().nodename
    short = hostname.partition(".")[0]
    named = options.node or environment.get("SLURMD_NODENAME")
    listed = _listed(lines, [named] if named else [short, hostname])
    name = listed or named or short
    is_node: bool | None = (
        bool(listed or options.node) or 0 in proc.depths("slurmd") or (False if lines else None)
    )
    has_gpus: bool | None = False if is_node is False else None
    if listed:
        gpus = counts_by_type(conf.settings(path, name).get("gres", ""), "gpu")
        has_gpus = any(gpus.values()) and Layout.read(path, name).is_nvidia
    elif slurm.settings and not is_node:  # a configless login node, where scontrol answered
        is_node = has_gpus = False
    keys = ("slurmctldhost", "controlmachine", "accountingstoragehost")
    servers = {re.split(r"[.(]", value)[0] for key, value in slurm.settings if key in keys} - {"localhost"}
    config = load_config(options.config_path, environment)
    return Host(name, config, slurm, is_node, has_gpus, short in servers, options, until)


def _listed(lines: list[dict[str, str]], names: list[str]) -> str | None:
    """Slurm's name for the node that has one of these as its name or its host's."""
    for pairs in lines:
        with contextlib.suppress(KeyError, ValueError):
            nodes = hostlist.expand(pairs["nodename"])
            hosts = hostlist.expand(pairs.get("nodehostname", ""))
            for alias, node in [*zip(nodes, nodes), *zip(hosts, nodes)]:
                if alias in names or alias.partition(".")[0] in names or alias == "localhost":
                    return node
    return None
