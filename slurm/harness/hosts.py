"""The containers of one cluster, the network between them, and the directory that holds their files."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import images, site, standin
from .container import Container
from .process import HarnessError, run

SWITCH = "switch"  # holds the bridge, so that the real machine's network is never touched


def instances() -> list[Hosts]:
    return [Hosts(path.name) for path in sorted((images.cache_dir() / "clusters").glob("*"))]


class Hosts:
    def __init__(self, instance: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", instance):
            raise HarnessError(f"{instance!r} cannot name an instance; use letters, digits and hyphens")
        self.instance = instance
        self.directory = images.cache_dir() / "clusters" / instance
        self.etc = self.directory / "etc"
        self.shared = self.directory / "shared"
        self._containers = {name: Container(self.directory / name) for name in (SWITCH, *site.HOSTS)}

    def __getitem__(self, host: str) -> Container:
        if host not in site.HOSTS:
            raise HarnessError(f"there is no host {host}; choose from {', '.join(site.HOSTS)}")
        return self._containers[host]

    @property
    def running(self) -> bool:
        return any(container.running for container in self._containers.values())

    def state_dir(self, host: str) -> Path:
        return self[host].directory / "nvml"

    def claim(self) -> None:
        """Make the directory, and clear away those of clusters whose owners were killed."""
        for other in instances():
            if other._containers[SWITCH].died and not other.running:
                shutil.rmtree(other.directory, ignore_errors=True)
        try:
            (images.cache_area("clusters") / self.instance).mkdir()
        except FileExistsError:
            raise HarnessError(f"the cluster {self.instance} is up already; take it down first") from None

    def start(self, layers: Sequence[Path], deb: Path | None) -> None:
        self._containers[SWITCH].start(layers, {})
        self._switch("link add bridge0 up type bridge")
        layers = [*layers, self._install(layers, deb)]
        self.shared.mkdir()
        self.shared.chmod(0o777)
        for name in site.HOSTS:
            host = self[name]
            self.state_dir(name).chmod(0o755)
            binds = {"/etc/slurm": self.etc, "/shared": self.shared}
            host.start(layers, {**binds, standin.DEFAULT_STATE_DIR: self.state_dir(name)})
            shutil.copyfile(site.CONF / "hosts", host.root / "etc/hosts")
            (host.root / "etc/hosts").chmod(0o644)
            self._switch(f"link add {name} up master bridge0 type veth peer name eth0 netns {host.pid}")
            minors = [str(gpu.minor) for gpu in site.gpus(name)]
            host.run(["sh", "-s", site.address(name), *minors], input=(site.CONF / "boot.sh").read_text())

    def set_link(self, host: str, state: str) -> None:
        self._switch(f"link set {self[host].name} {state}")

    def detach(self) -> None:
        for container in self._containers.values():
            container.detach()

    def remove(self) -> None:
        for container in reversed(self._containers.values()):
            container.stop()
        # Another cluster, as it starts, may be clearing this one away too.
        shutil.rmtree(self.directory, ignore_errors=True)

    def _install(self, layers: Sequence[Path], deb: Path | None) -> Path:
        inputs, layer = self.directory / "inputs", self.directory / "layer"
        shutil.copytree(images.standin_build(), inputs / "standin")
        if deb:
            shutil.copy(deb, inputs / "product.deb")
        images.add_layer(layers, layer, (site.CONF / "install.sh").read_text(), {"/mnt": inputs})
        return layer

    def _switch(self, command: str) -> None:
        run(["nsenter", f"--target={self._containers[SWITCH].pid}", "--net", "ip", *command.split()])
