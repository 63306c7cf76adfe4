"""Small, untimed versions of benchmarks/scale.py."""

import pytest

from gpu_accounting.formats import admin_comment
from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.usage import Detail, Usage
from tests.support import scale
from tests.support.ledger import KINDS, add_ledger, settings
from tests.support.samples import END, run


@pytest.mark.parametrize(("kind", "ledger"), [("mariadb", False), ("mariadb", True), ("mysql", True)])
def test_64_nodes_that_deliver_together_are_each_counted_once(make_db, tmp_path, kind, ledger):
    db = make_db(kind=kind)
    if ledger:
        add_ledger(db)
    scale.add_job(db, 7, 64, END)
    # Each claims to be alone, so that all start at once and exceed the grant's 20 connections.
    spools = [scale.spooled(tmp_path / str(n), [scale.node_record(7, n, 1, END)]) for n in range(1, 65)]
    scale.deliver_together(settings(db), spools, at_once=24)
    assert scale.faults(db.sql, 7, 64, ledger) == []


def test_the_last_of_10_000_nodes_completes_the_totals_in_a_small_comment():
    whole = run(nodes="n[1-10000]", gpus=80_000)
    usage = Usage(detail=Detail.TOTALS)
    for number in range(1, 10_000):
        usage = usage.merge(whole, measure_node(scale.node_record(7, number, 10_000, END), whole))
    last = measure_node(scale.node_record(7, 10_000, 10_000, END), whole)
    comment = merged(admin_comment.write("", whole, usage), whole, [last, last], "json")
    assert admin_comment.read(comment).totals(whole).public().items() >= scale.totals(10_000).items()
    assert len(comment) < 4096


@pytest.mark.parametrize("kind", KINDS)
def test_every_statement_uses_an_index(make_db, tmp_path, kind):
    db = add_ledger(make_db(kind=kind))
    scale.fill(db, 5000)
    with scale.captured() as statements:
        assert scale.exercise(db, tmp_path, 5001) == []
    plans = {statement: plan for _, statement, plan in scale.explained(db, statements)}
    assert any(statement.startswith("UPDATE lab_job_table") for statement in plans)
    assert [statement for statement, plan in plans.items() if scale.scans(plan)] == []
