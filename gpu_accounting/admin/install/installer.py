"""The plans for installing and uninstalling. Making one changes nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpu_accounting.admin.install import configuration, grant, guide, hook, package, units
from gpu_accounting.admin.install import site as sites
from gpu_accounting.admin.install.configuration import Wishes
from gpu_accounting.admin.install.tree import Plan, Tree
from gpu_accounting.core import config as configs
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import UsageError
from gpu_accounting.spool import ASIDE, WAITING, Spool, spools


class Installer:
    def __init__(
        self, root: str, slurm_conf: str | None, slurm_version: str | None, environment: Mapping[str, str]
    ) -> None:
        self.tree = Tree(root)
        # The environment tells of this host, not of an image's.
        self._environment = {} if self.tree.is_image else dict(environment)
        self._again = ["gpu-accounting", "install", *(["--root", root] if self.tree.is_image else [])]
        if slurm_conf:
            self._environment["SLURM_CONF"] = os.path.abspath(slurm_conf)
            self._again += ["--slurm-conf", slurm_conf]
            if self.tree.text(self._environment["SLURM_CONF"]) is None:
                where = "; give the path that it has inside the image" if self.tree.is_image else ""
                raise UsageError(f"--slurm-conf {slurm_conf} is not a file that can be read{where}")
        self._site = sites.read(self.tree, self._environment)
        self._version = sites.version(self.tree, slurm_version)
        self._path = configuration.locate(self.tree, self._environment)

    def install(
        self, wishes: Wishes, bin_dir: str | None, repair: bool | None, login_host: str | None
    ) -> tuple[Plan, list[str]]:
        """The plan, and the steps that are left to the admin."""
        plan = Plan()
        commands = package.bin_directory(self.tree, bin_dir, plan)
        config = configuration.set_up(self.tree, self._path, self._site, wishes, plan)
        if repair and not config.database:
            raise UsageError(
                f"--repair needs [DATABASE] in {config.path}; use it on a host that has the login"
            )
        repair = units.has_repair(self.tree) if repair is None else repair
        hook.set_up(self.tree, commands, plan)
        units.set_up(self.tree, config, commands, repair, plan)
        hooks_find = configs.locate({"SLURM_CONF": self._site.path})
        if self._environment.get("GPU_ACCOUNTING_CONFIG") and config.path != hooks_find:
            plan.notes.append(f"Slurm gives hooks no GPU_ACCOUNTING_CONFIG, so they will read {hooks_find}.")
        plan.notes += guide.iu_notes(self.tree, self._site, self._version)
        return plan, [
            *guide.grants(config, self._cluster(config), login_host, self._again, repair),
            *guide.rollout(self.tree, self._site, self._version, config),
        ]

    def install_hook(self, bin_dir: str | None) -> Plan:
        plan = Plan()
        hook.set_up(self.tree, package.bin_directory(self.tree, bin_dir, plan), plan)
        return plan

    def uninstall(self) -> Plan:
        plan = Plan()
        config = self._config()
        hook.take_down(self.tree, plan)
        units.take_down(self.tree, plan)
        plan.notes += guide.remains(self.tree, self._site, self._version)
        if kept := [path for path in (config.path, config.state_dir) if self.tree.real(path).exists()]:
            plan.notes.append(f"Kept: {' and '.join(kept)}.")
        for spool in spools(config.state_dir):
            here = Spool(str(self.tree.real(spool.directory)))
            if count := len(here.entries(WAITING) + here.entries(ASIDE)):
                plan.notes.append(
                    f"Undelivered records in {spool.directory}: {count}. Before the package goes:\n"
                    "    gpu-accounting flush --retry"
                )
        return plan

    def grant(self, kind: str, login_host: str | None) -> str:
        config = self._config()
        return grant.statements(kind, config, self._cluster(config), login_host, secret=True)

    def _config(self) -> Config:
        return configuration.parse(configuration.present(self.tree, self._path), self._path)

    def _cluster(self, config: Config) -> str:
        """Hooks go by Slurm's name for it."""
        return self._site.value("ClusterName") or config.cluster or ""
