"""A database with slurmdbd's tables, whose rows the test writes as slurmdbd would."""

import contextlib
import itertools
import re
import time

from gpu_accounting.slurm import hostlist

from .server import PROJECT

FIXTURES = PROJECT / "tests/fixtures"
RELEASES = ("22.05", "24.11", "26.05")
PASSWORD = "s3cret;#%x"
GPU, SHARD, A100, MPS = 1007, 1003, 1012, 1009  # ids in tres_table, which differ from site to site
PENDING, RUNNING, SUSPENDED, COMPLETED, CANCELLED, REQUEUED, RESIZING = 0, 1, 2, 3, 4, 1024, 8192

_numbers = itertools.count(1)


def statements(text):
    return [
        part for part in re.split(r";\s*$", re.sub(r"(?m)^\s*--.*$", "", text), flags=re.M) if part.strip()
    ]


class SlurmDb:
    """Each has a database and logins of its own, so that tests can share a server."""

    def __init__(self, server, release="24.11", cluster="lab"):
        self.server = server
        self.release = release
        self.cluster = cluster.lower()
        self.name = f"slurm{next(_numbers)}"
        self._connection = server.connect()
        self.sql(f"CREATE DATABASE {self.name}")
        self._connection.close()
        self._connection = None
        self._keys = itertools.count(1 if release == "22.05" else 2**63 + 1)
        self.add_cluster(self.cluster)
        tres = [(1, "cpu", ""), (GPU, "gres", "gpu"), (SHARD, "gres", "shard"), (A100, "gres", "gpu:a100")]
        for key, kind, name in [*tres, (MPS, "gres", "mps")]:
            self.insert("tres_table", id=key, type=kind, name=name)
        self.insert("qos_table", id=1, name="normal")
        self.writer = self.grant("grant-writer.sql")

    def close(self):
        self.sql(f"DROP DATABASE {self.name}")
        self._connection.close()

    def sql(self, statement, values=None):
        """Run as the server's root, and return the rows."""
        if self._connection is None or not self._connection.is_connected():
            self._connection = self.server.connect(database=self.name, sql_mode="NO_ENGINE_SUBSTITUTION")
        with self._connection.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall() if cursor.description else []

    def insert(self, table, **values):
        names, marks = ", ".join(f"`{name}`" for name in values), ", ".join(["%s"] * len(values))
        self.sql(f"INSERT INTO `{table}` ({names}) VALUES ({marks})", list(values.values()))

    def add_cluster(self, cluster):
        names = ["schema-24.11", "upgrade-26.05"] if self.release == "26.05" else [f"schema-{self.release}"]
        text = "".join((FIXTURES / f"{name}.sql").read_text() for name in names)
        if self.server.kind == "mysql":  # which allows text no default; slurmdbd leaves it out there too
            text = re.sub(r"((?:text|blob)(?: NOT NULL)?) DEFAULT '[^']*'", r"\1", text)
        text = re.sub(r"`?lab_(\w+)`?", rf"`{cluster}_\1`", text).replace(
            "CREATE TABLE", "CREATE TABLE IF NOT EXISTS"
        )
        for statement in statements(text):
            self.sql(statement)
        for key, (user, account) in enumerate([("alice", "physics"), ("bob", "biology")], 1):
            self.insert(f"{cluster}_assoc_table", id_assoc=key, user=user, acct=account)

    def grant(self, file, cluster=None):
        """Run one of the project's grant files, filled in as an admin would, and return its login."""
        text = (PROJECT / "sql" / file).read_text().replace("slurm_acct_db", self.name)
        text = text.replace("mycluster", cluster or self.cluster).replace("CHANGE-ME", PASSWORD)
        text = re.sub(r"'(gpu_\w+)'@", rf"'\1_{self.name}'@", text)
        for statement in statements(text):
            self.sql(statement)
        return re.search(r"'(gpu_\w+)'@", text)[1]

    def login(self, name, *grants, password=PASSWORD):
        """A login with grants such as "SELECT ON lab_job_table"."""
        user = f"{name}_{self.name}"
        self.sql(f"CREATE USER '{user}'@'%' IDENTIFIED BY '{password}'")
        for grant in grants:
            self.sql(f"GRANT {grant} TO '{user}'@'%'")
        return user

    def settings(self, user=None, password=PASSWORD):
        """The [DATABASE] section, for the writer unless told otherwise."""
        return (
            f"[DATABASE]\nhost = 127.0.0.1\nport = {self.server.port}\nuser = {user or self.writer}\n"
            f"password = {password}\ndatabase = {self.name}\n"
        )

    def add_job(self, job_id, start, end, *, nodes="n1", gpus=1, cluster=None, **columns):
        """Add a row, by default alice's and COMPLETED (RUNNING if `end` is 0), and return its key."""
        values = {
            "job_db_inx": next(self._keys),
            "id_job": job_id,
            "job_name": "train",
            "id_assoc": 1,
            "id_user": 61500,
            "id_qos": 1,
            "account": "physics",
            "partition": "gpu",
            "het_job_offset": 0xFFFFFFFE,
            "state": COMPLETED if end else RUNNING,
            "time_submit": (start or int(time.time())) - 1,
            "time_start": start,
            "time_end": end,
            "nodelist": nodes,
            "nodes_alloc": len(hostlist.expand(nodes)) if start else 0,
            "tres_alloc": "1=8" + (f",{GPU}={gpus}" if gpus else ""),
            **columns,
        }
        self.insert(f"{cluster or self.cluster}_job_table", **values)
        return values["job_db_inx"]

    def update(self, key, **columns):
        changes = ", ".join(f"`{name}` = %s" for name in columns)
        self.sql(
            f"UPDATE `{self.cluster}_job_table` SET {changes} WHERE job_db_inx = %s", [*columns.values(), key]
        )

    def comment(self, key, cluster=None):
        return self.sql(
            f"SELECT admin_comment FROM `{cluster or self.cluster}_job_table` WHERE job_db_inx = {key}"
        )[0][0]


@contextlib.contextmanager
def setting(db, name, value):
    db.sql(f"SET GLOBAL {name} = %s", [value])
    try:
        yield
    finally:
        db.sql(f"SET GLOBAL {name} = DEFAULT")
