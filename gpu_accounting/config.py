"""record_gpu_usage.conf. A bad value is named and replaced by its default; it never stops a hook."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

CONFIG_NAME = "record_gpu_usage.conf"
COMMENT_FORMATS = ("json", "iu", "jobstats", "none")
_LARGEST_FILE = 1_000_000
_MOST_PROBLEMS = 20


class DatabaseConfig(NamedTuple):
    host: str = "localhost"
    port: int | None = None
    user: str | None = None
    password: str | None = None
    database: str = "slurm_acct_db"
    unix_socket: str | None = None
    ssl_ca: str | None = None
    url: str | None = None

    def __repr__(self) -> str:
        return f"DatabaseConfig(host={self.host!r}, user={self.user!r})"


class Problem(NamedTuple):
    """A fault in a configuration file, and what is done in spite of it."""

    cause: str
    outcome: str = ""

    def __str__(self) -> str:
        return f"{self.cause}; {self.outcome}" if self.outcome else self.cause


class Config(NamedTuple):
    path: str
    cluster: str | None = None
    database: DatabaseConfig | None = None
    slurm_bin: str | None = None
    state_dir: str = "/var/spool/gpu-accounting"
    forward_dir: str | None = None
    deadline: float = 5.0
    enable_accounting: bool = True
    watch: bool = False
    interval: float = 2.0
    interim: float = 600.0
    format: str = "json"
    unreadable: OSError | None = None  # why the file could not be read
    problems: tuple[Problem, ...] = ()

    @property
    def why_no_database(self) -> str:
        if self.unreadable:
            return f"cannot read {self.path}: {(self.unreadable.strerror or 'failed').lower()}"
        return f"{self.path} has no [DATABASE] section"


def bare(value: str) -> str:
    """A name or a number, without quotes around it or a comment after it."""
    return re.sub(r'^"(.*)"$', r"\1", re.split(r"\s+[;#]", value)[0])


def _directory(value: str) -> str:
    if not value.startswith("/") or re.search(r"\s[;#]|\0", value):
        raise ValueError("an absolute path, with no comment after it")
    return value


def _seconds(value: str) -> float:
    # The shell hook reads the deadline too, and accepts exactly these spellings.
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", value) or not float(value):
        raise ValueError("a number of seconds above 0 and below 1000")
    return float(value)


def _interval(value: str) -> float:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?", value) or not 0.1 <= float(value) <= 60:
        raise ValueError("a number of seconds from 0.1 to 60")
    return float(value)


def _interim(value: str) -> float:
    if not re.fullmatch(r"[0-9]{1,5}", value) or not int(value):
        raise ValueError("a whole number of seconds from 1 to 99999")
    return float(value)


def _port(value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", value) or not 0 < int(value) < 65536:
        raise ValueError("a port number")
    return int(value)


def yes_or_no(value: str) -> bool:
    if value.lower() not in ("yes", "true", "on", "1", "no", "false", "off", "0"):
        raise ValueError("yes or no")
    return value.lower() in ("yes", "true", "on", "1")


def _format(value: str) -> str:
    if value.lower() not in COMMENT_FORMATS:
        raise ValueError("one of " + ", ".join(COMMENT_FORMATS))
    return value.lower()


_KEYS: dict[str, dict[str, Callable[[str], Any]]] = {
    "CLUSTER": {"name": bare, "slurm_bin": _directory},
    "DATABASE": {**dict.fromkeys(DatabaseConfig._fields, str), "host": bare, "database": bare, "port": _port},
    "NODE": {
        "state_dir": _directory,
        "forward_dir": _directory,
        "deadline": _seconds,
        "enable_accounting": yes_or_no,
        "watch": yes_or_no,
        "interval": _interval,
        "interim": _interim,
    },
    "COMMENT": {"format": _format},
}


def slurm_conf_path(environment: Mapping[str, str]) -> str:
    return environment.get("SLURM_CONF") or "/etc/slurm/slurm.conf"


def locate_config(environment: Mapping[str, str]) -> str:
    if environment.get("GPU_ACCOUNTING_CONFIG"):
        return os.path.abspath(environment["GPU_ACCOUNTING_CONFIG"])
    beside = os.path.join(os.path.dirname(os.path.abspath(slurm_conf_path(environment))), CONFIG_NAME)
    # Under configless Slurm, SLURM_CONF points into slurmd's cache, which never holds our file.
    return beside if os.path.exists(beside) else os.path.join("/etc/slurm", CONFIG_NAME)


def load_config(path: str | None = None, environment: Mapping[str, str] = os.environ) -> Config:
    """Read the file that is named, or else the one that the environment leads to."""
    path = os.path.abspath(path) if path else locate_config(environment)
    try:
        return parse_config(read_config_text(path), path)
    except OSError as error:
        return Config(path, unreadable=error)


def read_config_text(path: str) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_LARGEST_FILE + 1)
    if len(text) > _LARGEST_FILE:
        raise OSError(0, "it is over the limit of 1 megabyte for a configuration")
    if text.count("\0") > len(text) // 4:
        raise OSError(0, "it is not plain text; save it as utf-8")
    return text


def in_file(problems: list[Problem], path: str) -> list[Problem]:
    """The first problems of a file, each with its path."""
    more = len(problems) - _MOST_PROBLEMS
    shown = [*problems[:_MOST_PROBLEMS], Problem(f"it has {more} more faults")] if more > 0 else problems
    return [Problem(f"{path}: {problem.cause}", problem.outcome) for problem in shown]


def read_settings(text: str, problems: list[Problem]) -> Iterator[tuple[str, str, str]]:
    """Yield section, key and value.

    configparser is not used: it drops a whole file for one stray line, joins an indented key to the
    value above, and quotes lines, which may hold the password, in its errors.
    """
    section = ""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line[0] in "#;":
            continue
        if match := re.match(r"\[(.*?)\]", line):
            section = match[1].strip().upper()
        elif match := re.fullmatch(r"(\w[\w.+-]*)\s*[=:]\s*(.*)", line):
            yield section, match[1].lower(), match[2]
        else:
            problems.append(Problem(f"line {number} is neither [SECTION] nor key = value", "it is ignored"))


def _unknown(section: str, key: str) -> str:
    import difflib

    home = next((f"; it belongs under [{name}]" for name in _KEYS if key in _KEYS[name]), "")
    # A password on a line of its own can read as a key, so only a near miss is quoted.
    if section == "DATABASE" and not home and not difflib.get_close_matches(key, _KEYS[section], cutoff=0.75):
        return "[DATABASE] has a key that is not known"
    return f"[{section}] {key} is not a known key{home}"


def parse_config(text: str, path: str) -> Config:
    problems: list[Problem] = []
    found: dict[str, dict[str, Any]] = {section: {} for section in _KEYS}
    for section, key, value in read_settings(text, problems):
        convert = _KEYS.get(section, {}).get(key)
        if convert is None:
            # Looking for a near miss is slow, and only the first problems are shown.
            problems.append(Problem(_unknown(section, key) if len(problems) < _MOST_PROBLEMS else ""))
        elif value:
            try:
                found[section][key] = convert(value)
            except ValueError as wanted:
                # In [DATABASE], a password may have strayed into the value.
                setting = key if section == "DATABASE" else f"{key} = {value!r}"
                problems.append(Problem(f"[{section}] {setting} is not {wanted}", "the default is used"))
    return Config(
        path,
        cluster=found["CLUSTER"].get("name"),
        slurm_bin=found["CLUSTER"].get("slurm_bin"),
        database=DatabaseConfig(**found["DATABASE"]) if found["DATABASE"] else None,
        problems=tuple(in_file(problems, path)),
        **found["NODE"],
        **found["COMMENT"],
    )
