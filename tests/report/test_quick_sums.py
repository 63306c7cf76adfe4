"""The quick path for sacct's text gives what the general path gives, and takes our own comments."""

import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_accounting.errors import UsageError
from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Sum, group_by
from gpu_accounting.report.bills import priced
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.sources.from_text import TextSource
from gpu_accounting.report.sources.source import SourceOptions
from gpu_accounting.site_config import parse_site
from gpu_accounting.slurm.sacct import FIELDS
from tests.support.other_tools import blob
from tests.support.sacct import job, line, text
from tests.support.samples import END, START, gpu, process, record, run
from tests.support.slurmdb import FIXTURES
from tests.support.watching import Bench, Load

DAY = 86400


def on_nodes(count, reporting=None):
    whole = run(nodes=f"n[1-{count}]", gpus=count)
    names = whole.nodes[:reporting]
    nodes = [measure_node(record(gpu(process(50), node=name), node=name), whole) for name in names]
    return line(
        NodeList=whole.last.nodelist,
        AllocTRES=f"gres/gpu={count}",
        AdminComment=merged("", whole, nodes, "json"),
    )


def noted(code, *processes, **fields):
    return gpu(*processes, notes=frozenset({code}), **fields)


WATCHED = Bench(Load(1, 999, sm=30), interval=100).watch(900).record(1000).gpus[0]
ORDINARY = {
    "one GPU": job(1, 80),
    "typed GPUs": job(1, 80, 0, 33, 100, kind="a100"),
    "unused": job(1, gpu()),
    "unknown": job(1, noted("accounting_off", processes=None, energy_millijoules=None)),
    "partly known": job(1, 80, noted("timeout", index=1, processes=None)),
    "no Prolog": job(1, noted("no_prolog", process(80))),
    "a MIG slice": job(1, noted("mig", processes=None), kind="1g.5gb"),
    "watched": job(1, WATCHED),
    "three days": job(1, 70, end=START + 3 * DAY),
    "no time": job(1, gpu(), end=START),
    "an array task": job("7_3", 80),
    "two nodes": on_nodes(2),
    "too large for its details": on_nodes(300),
}
UNUSUAL = [
    job(1, noted("truncated", process(20, begins=500, seconds=500), missing_before_us=(START + 500) * 10**6)),
    job(1, noted("no_prolog")),
    job(1, 80, AllocTRES="gres/gpu=1,gres/shard=2"),
    job(1, 80, State="RESIZING"),
    job(1, 80, Submit=END),
    job(1, 80, ElapsedRaw=400),
    on_nodes(2, reporting=1),
    line(),
    line(end=0, State="RUNNING"),
    line(AllocTRES="cpu=1"),
    *(
        line(AllocTRES=f"gres/gpu={json.loads(comment)['gpu_accounting']['gpu_count']}", AdminComment=comment)
        for path in sorted(FIXTURES.glob("comment*.txt"))
        for comment in path.read_text().splitlines()
        if comment.startswith("{")
    ),
]
OLDER = [
    {**one, "AdminComment": re.sub(r'"busy_upper_seconds":[\d.]+,', "", one["AdminComment"])}
    for one in ORDINARY.values()
]
PIECES = [
    "",
    " ",
    "0",
    "9",
    "-",
    ".",
    "x",
    '"',
    ",",
    "}}",
    "null",
    "\u0663",
    ',"busy_seconds":1',
    "RESIZING",
    "[]",
    '"v":2,',
]


SITE = parse_site("[RATES]\ndefault = 2\na100 = 3\n[RATES 2023-11-15]\na100 = 5\n")


_NODE = {"gpu_used_memory": {"0": 2**30, "1": 2**31}, "gpu_utilization": {"0": 80.5, "1": 3}}
BLOBS = [
    line("9", AllocTRES=f"gres/gpu={gpus}", AdminComment=blob({"nodes": dict.fromkeys(hosts, _NODE)}))
    for gpus, hosts in [(2, ["n1"]), (2, ["other"]), (1, ["n1"]), (3, ["n1"]), (2, ["n1", "n2"])]
]


@st.composite
def lines(draw):
    """A line, with up to three stretches of its fields replaced."""
    one = dict(draw(st.sampled_from([*ORDINARY.values(), *UNUSUAL, *OLDER, *BLOBS])))
    one["User"] = draw(st.sampled_from(["alice", "bob"]))
    for _ in range(draw(st.integers(0, 3))):
        field = draw(st.sampled_from([*FIELDS, *["AdminComment"] * 8]))
        value = one[field]
        begin = draw(st.one_of(st.integers(0, len(value)), st.just(len(value))))
        end = begin + draw(st.sampled_from([0, 1, 1, 3, 10**6]))
        one[field] = value[:begin] + draw(st.sampled_from([*PIECES, value])) + value[end:]
    return one


def rolled_up(items, grouping, selection):
    rollup = Rollup(grouping, selection, SITE)
    for item in items:
        rollup.add(item)
    groups, total, _ = rollup.result()
    return [
        {**row.pop("unmeasured_gpu_hours"), **row, "notes": str(row["notes"])} for row in [*groups, total]
    ]


@settings(max_examples=int(os.environ.get("QUICK_SUMS", "400")))
@given(
    st.lists(lines(), min_size=1, max_size=4),
    st.sets(st.sampled_from(["JobID", "Submit", "ElapsedRaw", "NodeList", "ReqTRES"]), max_size=2),
    st.sampled_from(
        [
            ["user"],
            ["account", "day"],
            ["month"],
            ["cluster", "qos", "partition"],
            ["node", "name"],
            ["model"],
        ]
    ),
    st.sampled_from(
        [
            Selection(),
            Selection(START + 100, START + DAY),
            Selection(END, END + 1),
            Selection(users=frozenset({"alice"}), names=frozenset({"train"})),
            Selection(names=frozenset({"tr*"}), below=85, min_gpu_hours=0.1),
        ]
    ),
    st.booleans(),
)
def test_sums_and_warnings_are_those_of_whole_runs_on_any_input(
    found, absent, keys, selection, empty_means_idle
):
    saved = text(*found, columns=[name for name in FIELDS if name not in absent]).splitlines(keepends=True)
    grouping, results, warnings = priced(group_by(*keys), SITE), [], []
    for is_quick in (True, False):
        warnings.append([])
        source = TextSource(SourceOptions(warnings[-1].append, empty_means_idle=empty_means_idle), saved)
        try:
            items = source.sums(selection, grouping) if is_quick else source.runs(selection)
            results.append(rolled_up(items, grouping, selection))
        except UsageError as error:
            results.append([{"refused": str(error)}])
    quick, general = results
    assert quick == [pytest.approx(row) for row in general]
    assert warnings[0] == warnings[1]


@pytest.mark.parametrize("one", [*ORDINARY.values(), BLOBS[0]], ids=[*ORDINARY, "jobstats"])
def test_the_comments_that_we_write_take_the_quick_path(one):
    source = TextSource(SourceOptions(print), text(one).splitlines(keepends=True))
    [item] = source.sums(Selection(), group_by("user"))
    assert isinstance(item, Sum)


def test_a_comment_that_is_damaged_after_its_totals_keeps_them_and_says_so(report):
    one = job(1, 80)
    one["AdminComment"] = one["AdminComment"].replace('"epilog_ms":', '"epilog_ms":x')
    shown = " ".join(report("-j", 1, text=text(one)).split())
    assert "800 busy, 200 idle" in shown
    assert "damaged after its totals" in shown
