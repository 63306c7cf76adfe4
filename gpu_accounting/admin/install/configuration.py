"""record_gpu_usage.conf and state_dir. A configuration that somebody wrote is never changed."""

from __future__ import annotations

import os
import re
import secrets
import stat
from collections.abc import Mapping
from typing import NamedTuple

from gpu_accounting.admin import system
from gpu_accounting.admin.install import package
from gpu_accounting.admin.install.plan import Plan
from gpu_accounting.admin.slurm import Slurm
from gpu_accounting.admin.tree import Tree
from gpu_accounting.core import config as configs
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError, UsageError
from gpu_accounting.node import slurmconf

USUAL_PATH = f"/etc/slurm/{configs.FILE_NAME}"
_EXAMPLE = f"etc/{configs.FILE_NAME}"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Wishes(NamedTuple):
    """What the options say about a new configuration."""

    copy: str | None = None  # the whole text
    cluster: str | None = None
    db_host: str | None = None
    db_name: str | None = None
    forward_dir: str | None = None
    watch: bool = False


def locate(tree: Tree, environment: Mapping[str, str]) -> str:
    if not tree.is_image:
        return configs.locate(environment)
    beside = os.path.join(os.path.dirname(configs.slurm_conf(environment)), configs.FILE_NAME)
    return beside if tree.real(beside).exists() else USUAL_PATH


def present(tree: Tree, path: str) -> str | None:
    try:
        return tree.real(path).read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise SourceError(f"cannot read {path}: permission denied; run as root") from error


def parse(text: str | None, path: str) -> Config:
    return configs.parse((text or "").encode(errors="surrogateescape").decode("utf-8-sig", "replace"), path)


def set_up(slurm: Slurm, path: str, wishes: Wishes, plan: Plan) -> Config:
    tree = slurm.tree
    text = present(tree, path)
    if text is not None and text not in (_filled({}), package.shipped(_EXAMPLE)):
        _require_agreement(parse(text, path), wishes)
        new = text
    elif wishes.copy is not None:
        new = wishes.copy
        if not (copied := parse(new, path)).database and not copied.forward_dir:
            raise UsageError(
                "--config-from has neither [DATABASE] nor forward_dir; give it the first host's file"
            )
    else:
        new = _filled(_values(slurm, wishes))
    config = parse(new, path)
    if new == text:
        _close(tree, path, new, plan)
    elif config.problems and wishes.copy is None:
        raise UsageError(config.problems[0].removesuffix("; the default is used"))
    else:
        fresh = ", with a new password" if config.database and wishes.copy is None else ""
        plan.add(f"write {path}, mode 0600{fresh}", lambda: tree.write(path, new, 0o600))
    plan.notes += config.problems
    if not config.database and not config.forward_dir:
        remedy = "Run install again with --config-from and a copy from slurmdbd's host, or with --db-host"
        plan.notes.append(
            f"{path} names no database, so records will wait on this host."
            f" {remedy if new == _filled({}) else 'Give it [DATABASE] or forward_dir'}."
        )
    _make_state_dir(tree, config, plan)
    return config


def _values(slurm: Slurm, wishes: Wishes) -> dict[str, str]:
    # Only one host may make up a password, so a node that is told nothing gets no login.
    values = _storage(slurm)
    if wishes.db_host:
        values["host"] = wishes.db_host
    if values:
        # The ends satisfy the servers' password policies, which ask for each kind of character.
        values.update(user="gpu_writer", password=f"Gp{secrets.token_urlsafe(24)}-7")
        values["database"] = wishes.db_name or values.get("database") or configs.DatabaseConfig().database
    elif wishes.db_name:
        raise UsageError("--db-name needs --db-host too, as slurmdbd does not run here")
    values.update(forward_dir=wishes.forward_dir or "", watch="yes" if wishes.watch else "")
    if any(values.values()) or wishes.cluster:
        values["name"] = wishes.cluster or slurm.value("ClusterName")
    if bad := next((value for value in values.values() if not value.isprintable()), None):
        raise UsageError(f"{bad!r} cannot stand in a configuration; leave out its control characters")
    return values


def _storage(slurm: Slurm) -> dict[str, str]:
    """The host, port and name of slurmdbd's database, if this is slurmdbd's host."""
    if slurm.tree.is_image:
        return {}
    found = slurmconf.settings(os.path.join(os.path.dirname(slurm.path), "slurmdbd.conf"))
    here, server = os.uname().nodename, slurm.value("AccountingStorageHost")
    named = found.get("dbdhost", "")
    # Slurm's example has localhost, and nodes often have a copy of the whole directory.
    if named == "localhost":
        named = here if server in ("", *_LOOPBACK) or system.runs("slurmdbd") else server
    if named.partition(".")[0].lower() != here.partition(".")[0].lower():
        return {}
    # Nodes need a name for it that is not localhost. They have one for slurmdbd.
    names = [found.get("storagehost"), server, here]
    return {
        "host": next((name for name in names if name and name not in _LOOPBACK), here),
        "port": found.get("storageport", ""),
        "database": found.get("storageloc", ""),
    }


def _filled(values: Mapping[str, str]) -> str:
    """The example with these values, and its other keys as comments."""
    text = package.shipped(_EXAMPLE)
    for key, after in (("port", "host"), ("forward_dir", "state_dir")):
        if values.get(key) and not re.search(rf"(?m)^(# )?{key} =", text):
            text = re.sub(rf"(?m)^(# )?{after} =.*\n", rf"\g<0>{key} = \n", text)

    def line(match: re.Match[str]) -> str:
        return f"{match[1]} = {values[match[1]]}" if values.get(match[1]) else f"# {match[1]} = {match[2]}"

    return re.sub(r"(?m)^(?:# )?(\w+) = (.*)", line, text)


def _require_agreement(config: Config, wishes: Wishes) -> None:
    """The options that made a file may be given again. Others would be ignored, so they are refused."""
    pairs = {
        "--config-from": (wishes.copy is not None and parse(wishes.copy, config.path), config),
        "--cluster": (wishes.cluster, config.cluster),
        "--db-host": (wishes.db_host, config.database and config.database.host),
        "--db-name": (wishes.db_name, config.database and config.database.database),
        "--forward-dir": (wishes.forward_dir, config.forward_dir),
        "--watch": (wishes.watch, config.watch),
    }
    for option, (wished, found) in pairs.items():
        if wished and wished != found:
            raise UsageError(
                f"{config.path} is there already and differs from {option};"
                " install never overwrites it, so edit it or move it away"
            )


def _close(tree: Tree, path: str, text: str, plan: Plan) -> None:
    real = tree.real(path)
    status = real.stat()
    mode = stat.S_IMODE(status.st_mode)
    foreign = os.geteuid() == 0 and status.st_uid != 0
    if not mode & 0o177 and not foreign:
        return
    if not tree.is_image and system.may_be_squashed(str(real)):
        plan.notes.append(
            f"{path} is shared over the network, so its owner and its mode, {mode:04o}, are left as they are."
            " Root on a node may be nobody there, and the IU script drains a node that cannot read it."
            " Give each node a copy that is root's alone, or use forward_dir."
        )
        return

    def close() -> None:
        if tree.is_image:
            tree.write(path, text, 0o600)  # it may be a hard link to another image's file
        else:
            os.chown(real, 0, -1)
            real.chmod(0o600)

    was = f"{mode:04o}" + (f" and belonged to user {status.st_uid}" if foreign else "")
    plan.add(f"keep {path}, but make it root's alone, mode 0600: it was {was}", close)
    if mode & 0o004 and parse(text, path).database:
        plan.notes.append(f"Every user could read the password in {path}. Consider changing it.")


def _make_state_dir(tree: Tree, config: Config, plan: Plan) -> None:
    path = config.state_dir
    if not tree.real(path).exists():
        plan.add(f"make {path}, mode 0700", lambda: tree.make_directory(path, 0o700))
        return
    status = tree.real(path).stat()
    # It is not mended, since it may be a directory that others need, such as /tmp.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise SourceError(
            f"hooks would refuse state_dir {path}, which is not a directory that only root can write;"
            f" name one of its own in {config.path}, or if nothing else uses it, chown root and chmod 700 it"
        )
