"""An admin who types the manual's commands into a bare cluster.

In a page's `sh` blocks, a comment on a line of its own says where the commands after it are typed.
"""

import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from harness.cluster import HOSTS, NODES

from .image import block
from .server import PROJECT

SLURM_CONF = "/etc/slurm/slurm.conf"
PLACES = {
    "On every node and login host, and on slurmdbd's host:": HOSTS,
    "On every node, and on slurmdbd's host:": (*NODES, "ctl"),
    "On every node:": NODES,
    "On slurmdbd's host:": ["ctl"],
    "On the controller, and on a GPU node:": ["ctl", "n1"],
    "Change slurm.conf as install said. Then, on the controller:": ["ctl"],
    "Put the old lines back in slurm.conf. Then, on the controller:": ["ctl"],
}
# The hosts have no sshd. This leaves each request in a file, for `type` to pass on.
_SSH = '#!/bin/sh\nhost=$1; shift; umask 077; { echo "$*"; cat; } >/root/ssh-"$host"\n'


def steps(page, *headings):
    """The place and the text of each command, in the whole page or under some of its headings."""
    text = (PROJECT / page).read_text()
    if headings:
        text = "".join(re.search(rf"(?ms)^## {re.escape(name)}.*?(?=^## |\Z)", text)[0] for name in headings)
    return [
        (place, command)
        for commands in re.findall(r"(?ms)^```sh\n(# .*?)^```", text)
        for place, part in re.findall(r"(?m)^# (.*)\n((?:[^#].*\n)*)", commands)
        for command in re.findall(r"(?m)^\S.*\n(?:(?: .*|done)\n)*", part)
    ]


def bare(steps):
    """Steps without their remarks."""
    return [(place, re.sub(r" +#.*", "", command).strip()) for place, command in steps]


class Admin:
    def __init__(self, cluster, deb):
        self.cluster = cluster
        self.said = {}  # what each command last printed on each host
        self._conf = cluster.path("ctl", SLURM_CONF)
        self._first_conf = self._conf.read_text()
        shutil.copy(deb, cluster.path("ctl", "/shared"))
        self.add_command("ctl", "ssh", _SSH)

    def add_command(self, host, name, text):
        self.cluster.run(host, f"cat >/usr/local/bin/{name}; chmod 755 /usr/local/bin/{name}", input=text)

    def follow(self, steps):
        last = None
        for place, command in bare(steps):
            if place != last and place.startswith("Change slurm.conf"):
                advice = self.said["ctl", "gpu-accounting install"]
                self.edit(block(advice, "take out:"), block(advice, "put in:"))
            elif place != last and place.startswith("Put the old lines back"):
                self._conf.write_text(self._first_conf)
            last = place
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.type, PLACES[place], itertools.repeat(command)))

    def type(self, host, command):
        if command == "systemctl restart slurmdbd":  # the hosts have no systemd
            self.cluster.stop("slurmdbd")
            return self.cluster.start("slurmdbd")
        done = self.cluster.run(host, ["bash", "-eo", "pipefail", "-c", command], check=False)
        assert done.returncode == 0, f"{host}: {command}\n{done.stdout}{done.stderr}"
        self.said[host, command] = done.stdout
        for request in self.cluster.path(host, "/root").glob("ssh-*") if "ssh" in command else ():
            words, _, text = request.read_text().partition("\n")
            request.unlink()
            self.cluster.run(request.name.removeprefix("ssh-"), words, input=text)
        return done.stdout

    def edit(self, take_out, put_in):
        lines = self._conf.read_text().splitlines()
        for line in take_out:
            lines.remove(line)
        self._conf.write_text("".join(f"{line}\n" for line in lines + put_in))
