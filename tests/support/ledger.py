"""A ledger on a real server, and delivery, repair and reports in this process."""

import json

from gpu_accounting.config import parse_config
from gpu_accounting.db import migrate
from gpu_accounting.db.connection import connect
from gpu_accounting.delivery.deliver import Delivery
from gpu_accounting.delivery.repair import repair
from gpu_accounting.model.selection import Selection
from gpu_accounting.report import job_rows
from gpu_accounting.report.sources.choice import open_source
from gpu_accounting.report.sources.source import SourceOptions
from gpu_accounting.site_config import Site
from gpu_accounting.slurm import jobids
from tests.support import slurmdb
from tests.support.server import PROJECT

KINDS = ["mariadb", "mysql"]
TABLES = ["gpu_run", "gpu_run_source", "gpu_node", "gpu_device", "gpu_process"]


def settings(db, user=None, style="json"):
    return parse_config(f"{db.settings(user)}[COMMENT]\nformat = {style}\n", "test.conf")


def run_script(db, text):
    for statement in slurmdb.statements(text):
        db.sql(statement)


def add_ledger(db):
    run_script(db, (PROJECT / "sql/ledger.sql").read_text())
    db.grant("grant-ledger.sql")
    return db


def deliver(db, *records, **options):
    """Whether each record had to be written."""
    config = settings(db, **options)
    with connect(config) as database:
        delivery = Delivery(database, config)
        return [delivery.deliver(one) for one in records]


def report(db, job=1234, user=None):
    source = open_source("db", settings(db, user), SourceOptions(print))
    found, _ = source.named(jobids.parse([str(job)]), Selection())
    return json.loads(json.dumps(job_rows.jobs(found, Site())))["jobs"]


def mend(db, **options):
    return repair(settings(db, **options), 36500, [])


def init_db(db, user):
    with connect(settings(db, user)) as database:
        return migrate.migrate(database)


def view(db, columns="busy_seconds, notes"):
    return db.sql(f"SELECT {columns} FROM gpu_job_usage ORDER BY cluster, id_job")
