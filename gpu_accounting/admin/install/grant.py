"""The grants of sql/, for the login and the names of a configuration."""

from __future__ import annotations

import re

from gpu_accounting.admin.install import package
from gpu_accounting.config import Config, DatabaseConfig
from gpu_accounting.errors import UsageError

FILES = {"grant": "sql/grant-writer.sql", "ledger-grant": "sql/grant-ledger.sql"}
_PLACEHOLDER = "CHANGE-ME"
_NAMES = re.compile(rf"'gpu_writer'@'%'|'{_PLACEHOLDER}'|slurm_acct_db|`mycluster(\w+)`")


def statements(kind: str, config: Config, cluster: str, login_host: str | None, *, secret: bool) -> str:
    """Without `secret`, a stand-in takes the password's place."""
    found = login(config)
    if not cluster:
        raise UsageError("the cluster's name is unknown", f"set name under [CLUSTER] in {config.path}")
    account = (
        f"{_string(found.user or '')}@{_string(login_host or ('localhost' if found.unix_socket else '%'))}"
    )
    names = {
        "'gpu_writer'@'%'": account,
        f"'{_PLACEHOLDER}'": _string(found.password or "") if secret else "<the password>",
        "slurm_acct_db": _identifier(found.database),
    }
    text = re.sub(r"(?m)^(--.*)?\n", "", package.shipped(FILES[kind]))
    if found.ssl_ca:
        text = text.replace(" WITH MAX_USER", " REQUIRE SSL WITH MAX_USER")
    if config.format == "none":
        text = text.replace(", UPDATE (admin_comment)", "")
    text = _NAMES.sub(lambda match: names.get(match[0]) or _identifier(cluster.lower() + match[1]), text)
    if "\\" in text:
        text = f"SET SESSION sql_mode = REPLACE(@@sql_mode, 'NO_BACKSLASH_ESCAPES', '');\n{text}"
    return text if text.isascii() else f"SET NAMES utf8mb4;\n{text}"


def login(config: Config) -> DatabaseConfig:
    found = config.database
    if found is None:
        raise UsageError(
            f"{config.path} gives no database login", "run gpu-accounting install on slurmdbd's host first"
        )
    if found.url:
        from gpu_accounting.db import url

        found = url.login(found, config.path)
    if not found.user or found.password in (None, _PLACEHOLDER):
        raise UsageError(
            "no login is made without a user and a password of your own", f"set them in {config.path}"
        )
    return found


def _string(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _identifier(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"
