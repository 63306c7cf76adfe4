"""record_gpu_usage.conf and state_dir. A configuration that somebody wrote is never changed."""

from __future__ import annotations

import os
import re
import secrets
import stat
from collections.abc import Mapping
from typing import NamedTuple

from gpu_accounting.admin.install import package
from gpu_accounting.admin.install.plan import Plan
from gpu_accounting.config import (
    CONFIG_NAME,
    Config,
    DatabaseConfig,
    locate_config,
    parse_config,
    slurm_conf_path,
)
from gpu_accounting.errors import SourceError, UsageError
from gpu_accounting.slurm import conf
from gpu_accounting.slurm.settings import SlurmSettings
from gpu_accounting.system import mounts, proc
from gpu_accounting.system.rootfs import RootFs

USUAL_PATH = f"/etc/slurm/{CONFIG_NAME}"
_EXAMPLE = f"etc/{CONFIG_NAME}"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ConfigOptions(NamedTuple):
    """What the options say about a new configuration."""

    copy: str | None = None  # the whole text
    cluster: str | None = None
    db_host: str | None = None
    db_name: str | None = None
    forward_dir: str | None = None
    watch: bool = False


def locate(root_fs: RootFs, environment: Mapping[str, str]) -> str:
    if not root_fs.is_image:
        return locate_config(environment)
    beside = os.path.join(os.path.dirname(slurm_conf_path(environment)), CONFIG_NAME)
    return beside if root_fs.real(beside).exists() else USUAL_PATH


def present(root_fs: RootFs, path: str) -> str | None:
    try:
        return root_fs.real(path).read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise SourceError(f"cannot read {path}: permission denied", "run as root") from error


def parse(text: str | None, path: str) -> Config:
    return parse_config((text or "").encode(errors="surrogateescape").decode("utf-8-sig", "replace"), path)


def set_up(slurm: SlurmSettings, path: str, options: ConfigOptions, plan: Plan) -> Config:
    root_fs = slurm.root_fs
    text = present(root_fs, path)
    if text is not None and text not in (_filled({}), package.shipped(_EXAMPLE)):
        _require_agreement(parse(text, path), options)
        new = text
    elif options.copy is not None:
        new = options.copy
        if not (copied := parse(new, path)).database and not copied.forward_dir:
            raise UsageError(
                "--config-from has neither [DATABASE] nor forward_dir", "give it the first host's file"
            )
    else:
        new = _filled(_values(slurm, options))
    config = parse(new, path)
    if new == text:
        _close(root_fs, path, new, plan)
    elif config.problems and options.copy is None:
        raise UsageError(config.problems[0].cause)
    else:
        fresh = ", with a new password" if config.database and options.copy is None else ""
        plan.add(f"write {path}, mode 0600{fresh}", lambda: root_fs.write(path, new, 0o600))
    plan.notes += map(str, config.problems)
    if not config.database and not config.forward_dir:
        remedy = "Run install again with --config-from and a copy from slurmdbd's host, or with --db-host"
        plan.notes.append(
            f"{path} names no database, so records will wait on this host."
            f" {remedy if new == _filled({}) else 'Give it [DATABASE] or forward_dir'}."
        )
    _make_state_dir(root_fs, config, plan)
    return config


def _values(slurm: SlurmSettings, options: ConfigOptions) -> dict[str, str]:
    # Only one host may make up a password, so a node that is told nothing gets no login.
    values = _storage(slurm)
    if options.db_host:
        values["host"] = options.db_host
    if values:
        # The ends satisfy the servers' password policies, which ask for each kind of character.
        values.update(user="gpu_writer", password=f"Gp{secrets.token_urlsafe(24)}-7")
        values["database"] = options.db_name or values.get("database") or DatabaseConfig().database
    elif options.db_name:
        raise UsageError("--db-name needs --db-host too, as slurmdbd does not run here")
    values.update(forward_dir=options.forward_dir or "", watch="yes" if options.watch else "")
    if any(values.values()) or options.cluster:
        values["name"] = options.cluster or slurm.value("ClusterName")
    if bad := next((value for value in values.values() if not value.isprintable()), None):
        raise UsageError(f"{bad!r} cannot stand in a configuration", "leave out its control characters")
    return values


def _storage(slurm: SlurmSettings) -> dict[str, str]:
    """The host, port and name of slurmdbd's database, if this is slurmdbd's host."""
    if slurm.root_fs.is_image:
        return {}
    found = conf.settings(os.path.join(os.path.dirname(slurm.path), "slurmdbd.conf"))
    here, server = os.uname().nodename, slurm.value("AccountingStorageHost")
    named = found.get("dbdhost", "")
    # Slurm's example has localhost, and nodes often have a copy of the whole directory.
    if named == "localhost":
        named = here if server in ("", *_LOOPBACK) or proc.runs("slurmdbd") else server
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


def _require_agreement(config: Config, options: ConfigOptions) -> None:
    """The options that made a file may be given again. Others would be ignored, so they are refused."""
    pairs = {
        "--config-from": (options.copy is not None and parse(options.copy, config.path), config),
        "--cluster": (options.cluster, config.cluster),
        "--db-host": (options.db_host, config.database and config.database.host),
        "--db-name": (options.db_name, config.database and config.database.database),
        "--forward-dir": (options.forward_dir, config.forward_dir),
        "--watch": (options.watch, config.watch),
    }
    for option, (wished, found) in pairs.items():
        if wished and wished != found:
            raise UsageError(
                f"{config.path} is there already and differs from {option}",
                "install never overwrites it, so edit it or move it away",
            )


def _close(root_fs: RootFs, path: str, text: str, plan: Plan) -> None:
    real = root_fs.real(path)
    status = real.stat()
    mode = stat.S_IMODE(status.st_mode)
    foreign = os.geteuid() == 0 and status.st_uid != 0
    if not mode & 0o177 and not foreign:
        return
    if not root_fs.is_image and mounts.may_be_squashed(str(real)):
        plan.notes.append(
            f"{path} is shared over the network, so its owner and its mode, {mode:04o}, are left as they are."
            " Root on a node may be nobody there, and the IU script drains a node that cannot read it."
            " Give each node a copy that is root's alone, or use forward_dir."
        )
        return

    def close() -> None:
        if root_fs.is_image:
            root_fs.write(path, text, 0o600)  # it may be a hard link to another image's file
        else:
            os.chown(real, 0, -1)
            real.chmod(0o600)

    was = f"{mode:04o}" + (f" and belonged to user {status.st_uid}" if foreign else "")
    plan.add(f"keep {path}, but make it root's alone, mode 0600: it was {was}", close)
    if mode & 0o004 and parse(text, path).database:
        plan.notes.append(f"Every user could read the password in {path}. Consider changing it.")


def _make_state_dir(root_fs: RootFs, config: Config, plan: Plan) -> None:
    path = config.state_dir
    if not root_fs.real(path).exists():
        plan.add(f"make {path}, mode 0700", lambda: root_fs.make_directory(path, 0o700))
        return
    status = root_fs.real(path).stat()
    # It is not mended, since it may be a directory that others need, such as /tmp.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise SourceError(
            f"hooks would refuse state_dir {path}, which is not a directory that only root can write",
            f"name one of its own in {config.path}, or if nothing else uses it, chown root and chmod 700 it",
        )
