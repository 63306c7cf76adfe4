"""What a release stored must open whole in every later one. Add fixtures here, and never edit one."""

import json
import re

from gpu_accounting.core import record as records
from gpu_accounting.core.measure import measure_node
from gpu_accounting.core.usage import Detail, Usage
from gpu_accounting.formats import comment as comments
from gpu_accounting.formats import styles

from .support.samples import gpu, process, record, run
from .support.server import PROJECT
from .support.slurmdb import FIXTURES

EVERY_FIELD = record(
    gpu(process(80), process(None, pid=101, begins=500, seconds=10, mib=None), unfiltered=True),
    gpu(
        index=1,
        processes=None,
        energy_millijoules=None,
        notes=frozenset({"timeout"}),
        divisions=4,
        contended=True,
    ),
    node_count=2,
    sluid=2**63 + 5,
    prolog_at=1_700_000_000.5,
    follows=1_699_999_990.25,
)
PAIR = run(nodes="n[1-2]", gpus=4)


def test_a_spooled_record_of_version_1_opens_whole():
    assert records.decode((FIXTURES / "record-v1.json").read_bytes()) == EVERY_FIELD._replace(mps_percent=50)


def test_a_comment_of_version_1_opens_whole_and_takes_another_node_at_each_level_of_detail():
    first = Usage(saw_allocation=True).merge(PAIR, measure_node(EVERY_FIELD, PAIR))
    second = measure_node(record(gpu(process(40)), gpu(index=1), node="n2"), PAIR)
    stored = (FIXTURES / "comments-v1.txt").read_text().splitlines()
    assert list(map(comments.read, stored)) == [*(first.shed(detail) for detail in Detail), first]
    for comment in stored:
        totals = comments.read(styles.merge(comment, PAIR, [second], "json")).totals(PAIR)
        assert (totals.busy_ms, totals.measured_ms) == (800_000 + 400_000, 3_000_000)


def test_the_documented_comment_is_what_is_written():
    [example] = re.findall(r"```json\n(.*?)```", (PROJECT / "docs/comment-format.md").read_text(), re.S)
    assert json.loads(example) == json.loads(styles.merge("", run(), [measure_node(record(), run())], "json"))
