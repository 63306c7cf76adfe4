"""Run a Slurm cluster with stand-in GPUs, in containers on this machine."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from . import images, site
from .cluster import Cluster
from .container import missing
from .hosts import Hosts, instances
from .process import HarnessError

WELCOME = """\
Slurm {slurm} is up, with the hosts ctl, n1 and n2. In `{shell}`, try:
  sbatch --wait --gres=gpu:2 --wrap 'gpu-load --seconds 5 --utilization 80 --memory 4096'
  gpu-report --job 1
  mariadb slurm_acct_db -e 'SELECT id_job, admin_comment FROM `{name}_job_table`'
`{down}` removes it."""
BARE_WELCOME = (
    "Slurm {slurm} is up, with the hosts ctl, n1 and n2. `{shell}` enters it, and `{down}` removes it."
)


def up(options: argparse.Namespace) -> None:
    cluster = Cluster(
        options.slurm,
        deb=options.deb,
        wheel=options.wheel,
        bare=options.bare,
        name=options.name,
        instance=options.instance,
        packages=options.package,
    )
    print(f"Starting Slurm {options.slurm}. The first time, its image takes a minute to build.", flush=True)
    cluster.up()
    cluster.detach()
    commands = {
        verb: f"make cluster-{verb}"
        if options.instance == "default"
        else f"python3 -m harness {verb} --instance {options.instance}"
        for verb in ("shell", "down")
    }
    print(
        (BARE_WELCOME if options.bare else WELCOME).format(
            slurm=options.slurm, name=options.name.lower(), **commands
        )
    )


def shell(options: argparse.Namespace) -> None:
    enter = Hosts(options.instance)[options.host].enter(options.user)
    os.umask(0o022)
    os.execvp(enter[0], [*enter, "env", f"TERM={os.environ.get('TERM', 'dumb')}", "bash"])


def down(options: argparse.Namespace) -> None:
    Hosts(options.instance).remove()


def image(options: argparse.Namespace) -> None:
    if reason := missing():
        raise HarnessError(reason)
    print(images.image(options.slurm))


def clean(_: argparse.Namespace) -> None:
    if running := [hosts.instance for hosts in instances() if hosts.running]:
        raise HarnessError(f"the cache is in use; first run `down --instance {running[0]}`")
    # Only what is ours, in case the cache was pointed at a directory that holds more.
    for area in "clusters", "images":
        with suppress(FileNotFoundError):
            shutil.rmtree(images.cache_dir() / area)
    with suppress(OSError):
        images.cache_dir().rmdir()


def parser() -> argparse.ArgumentParser:
    release = argparse.ArgumentParser(add_help=False)
    release.add_argument("--slurm", choices=images.RELEASES, default="24.11", help="default: %(default)s")
    instance = argparse.ArgumentParser(add_help=False)
    instance.add_argument("--instance", default="default", help="tells clusters that run at once apart")

    top = argparse.ArgumentParser(prog="python3 -m harness", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)

    command = commands.add_parser("up", parents=[release, instance], help="start a cluster")
    product = command.add_mutually_exclusive_group(required=True)
    product.add_argument("--deb", type=Path, help="the gpu-accounting package to install")
    product.add_argument("--wheel", type=Path, help="make the package from this wheel")
    product.add_argument("--bare", action="store_true", help="Slurm only, with nothing of gpu-accounting")
    command.add_argument("--name", default="lab", help="its ClusterName (default: %(default)s)")
    command.add_argument("--package", action="append", default=[], help="also install this from PyPI")
    command.set_defaults(action=up)

    command = commands.add_parser("shell", parents=[instance], help="open a shell on one of its hosts")
    command.add_argument("host", nargs="?", choices=site.HOSTS, default="ctl")
    command.add_argument("--user", default="root", help="root (the default), alice or bob")
    command.set_defaults(action=shell)

    commands.add_parser("down", parents=[instance], help="stop and remove it").set_defaults(action=down)
    commands.add_parser("image", parents=[release], help="build an image now").set_defaults(action=image)
    commands.add_parser("clean", help="remove the cached images").set_defaults(action=clean)
    return top


def main() -> int:
    options = parser().parse_args()
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)  # so that a half-made cluster is removed
    try:
        if os.geteuid() != 0:
            raise HarnessError("the harness needs root")
        options.action(options)
    except (HarnessError, OSError) as error:
        print(f"harness: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
