import pytest

from gpu_accounting.slurm import conf
from gpu_accounting.slurm.gpu_order import Card, Layout
from gpu_accounting.slurm.gres import counts_by_type

A100, V100, A10 = "NVIDIA A100-SXM4-40GB", "Tesla V100", "NVIDIA A10"
FOUR = "Name=gpu File=/dev/nvidia[0-3]"
SMALL_FIRST = "Name=gpu Type=small File=/dev/nvidia[0-1]\nName=gpu Type=big File=/dev/nvidia[2-3]"
NVML, NVIDIA = "AutoDetect=nvml\n", "AutoDetect=nvidia\n"
IN_JOB = "PrologFlags=Alloc,RunInJob"


def cards(*minors, names=None, mig=()):
    """Cards in NVML's order. None is a lost one."""
    names = names or [A100] * len(minors)
    return [Card(i, minor, None if minor is None else names[i], i in mig) for i, minor in enumerate(minors)]


# NVML index 0 is /dev/nvidia2, 1 is nvidia3, 2 is nvidia0 and 3 is nvidia1.
SWAPPED = cards(2, 3, 0, 1)
MIXED = cards(2, 3, 0, 1, names=[A100, V100, V100, A100])


@pytest.fixture
def layout(tmp_path):
    def write(gres, gres_conf, slurm="", cgroup="ConstrainDevices=yes"):
        node = f"NodeName=n[01-04] Gres={gres}" if gres else ""
        (tmp_path / "slurm.conf").write_text(f"ClusterName=c\n{slurm}\n{node}\n")
        (tmp_path / "gres.conf").write_text(gres_conf)
        (tmp_path / "cgroup.conf").write_text(cgroup)
        return Layout.read(str(tmp_path / "slurm.conf"), "n02")

    return write


def placed(layout, visible, numbers=range(4)):
    placements = layout.place(numbers, visible)
    assert all(str(placement.reason) for placement in placements)
    return [placement.index for placement in placements]


def table(columns, rows):
    return pytest.mark.parametrize(columns, rows.values(), ids=rows.keys())


@table(
    "text, lines",
    {
        "case and spaces": (b"KEY = Value b=2", [{"key": "Value", "b": "2"}]),
        "comments": (b"# a=1\nb=2 # c=3\nd=x\\#y", [{"b": "2"}, {"d": "x#y"}]),
        "quotes": (b'a="x b=y" c=""', [{"a": "x b=y", "c": ""}]),
        "continuation": (b"a=1 \\ # why\r\nb=2,\\\r\n3\r\nc=4\\", [{"a": "1", "b": "2,3"}, {"c": "4"}]),
        "escaped backslash": (b"a=1\\\\\nb=2", [{"a": "1\\"}, {"b": "2"}]),
        "undecodable": (b"# caf\xe9\n\0\xff\na=1", [{"a": "1"}]),
    },
)
def test_lines_are_read_as_slurm_reads_them(tmp_path, text, lines):
    (tmp_path / "conf").write_bytes(text)
    assert list(conf.read(str(tmp_path / "conf"))) == lines


def test_includes_are_relative_to_the_first_file_and_skip_cycles_and_globs(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "conf").write_text("ClusterName=Red\nINCLUDE sub/%c\nInclude gone\nInclude ne*\nc=3")
    (tmp_path / "sub/red").write_text("a=1\ninclude next")
    (tmp_path / "next").write_text(f"b=2\nInclude {tmp_path}/conf\nInclude ./next")
    assert list(conf.read(str(tmp_path / "conf")))[1:] == [{"a": "1"}, {"b": "2"}, {"c": "3"}]


@pytest.mark.parametrize(
    ("gres", "counts"),
    [
        ("gpu", {"": 1}),
        ("gpu:tesla,shard:8", {"tesla": 1}),
        ("gpu:B:2(S:0,1),gpu:a:1(S:1),gpu:b:1", {"b": 3, "a": 1}),
        ("gpu:1g.5gb:no_consume:1K,gpumem:4", {"1g.5gb": 1024}),
    ],
)
def test_gres_values_give_counts_by_type(gres, counts):
    assert list(counts_by_type(gres, "gpu").items()) == list(counts.items())


def test_a_constrained_job_has_the_gpu_behind_its_device_file(layout):
    node = layout("gpu:1", "Name=gpu File=/dev/nvidia0")
    assert placed(node, cards(2, 3, 4, 5, 6, 7, 0, 1), [0]) == [6]


def test_types_come_in_the_order_of_slurm_conf(layout):
    [placement] = layout("gpu:big:2,gpu:small:2", SMALL_FIRST).place([2], cards(0, 1, 2, 3))
    assert placement.index == 0
    assert "/dev/nvidia0" in str(placement.reason)


def test_a_node_takes_the_default_that_stands_before_it(layout):
    slurm = "NodeName=DEFAULT Gres=gpu:big:2,gpu:small:2\nNodeName=default CPUs=2\nNodeName=n02\n"
    node = layout("", SMALL_FIRST, slurm + "NodeName=DEFAULT Gres=gpu:1\nNodeName=n03")
    assert placed(node, cards(0, 1, 2, 3)) == [2, 3, 0, 1]


@table(
    "gres, gres_conf, expected",
    {
        "as written": ("gpu:2", "Name=gpu Files=/dev/nvidia[3,0]", [3, 0, None, None]),
        "cut": ("gpu:big:1,gpu:small:2", SMALL_FIRST, [2, 0, 1, None]),
        "too few files": ("gpu:big:3,gpu:small:1", SMALL_FIRST, [2, 3, 0, None]),
        "untyped": ("gpu:3", SMALL_FIRST, [0, 1, 2, None]),
        "general lines first": (
            "gpu:2",
            "NodeName=n01 Name=gpu File=/dev/nvidia0\nNodeName=n[02-03] Name=gpu File=/dev/nvidia1\n"
            "Name=gpu File=/dev/nvidia3",
            [3, 1, None, None],
        ),
        "several files": (
            "gpu:3",
            "Name=gpu MultipleFiles=/dev/dri/card0,/dev/nvidia3\nName=gpu MultipleFiles=/dev/nvidia[0-1]\n"
            "Name=gpu MultipleFiles=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap[21-22]",
            [3, None, 2, None],
        ),
        "dynamic node": ("", FOUR, [0, 1, 2, 3]),
        "dynamic node with two types": ("", SMALL_FIRST, [None] * 4),
        "not NVIDIA's files": ("gpu:4", "Name=gpu File=/dev/dri/renderD[128-131]", [None] * 4),
        "malformed": ("gpu:4", "Name=gpu File=/dev/nvidia[0-\nName=gpu File=/dev/nvidia3", [None] * 4),
        "empty": ("gpu:4", "", [None] * 4),
    },
)
def test_without_autodetect_the_files_give_the_order(layout, gres, gres_conf, expected):
    assert placed(layout(gres, gres_conf), cards(0, 1, 2, 3)) == expected


def test_a_link_to_a_device_file_is_followed(layout, tmp_path):
    (tmp_path / "gpu0").symlink_to(tmp_path / "nvidia1")
    assert placed(layout("gpu:1", f"Name=gpu File={tmp_path}/gpu0"), SWAPPED, [0]) == [3]


@table(
    "gres, gres_conf, visible, expected",
    {
        "nvml": ("gpu:4", NVML, SWAPPED, [0, 1, 2, 3]),
        "nvidia": ("gpu:4", NVIDIA, SWAPPED, [2, 3, 0, 1]),
        "on for this node": ("gpu:4", f"NodeName=n02 {NVML}{NVIDIA}", SWAPPED, [0, 1, 2, 3]),
        "off for this node": ("gpu:4", f"{NVML}NodeName=n02 AutoDetect=off {FOUR}", SWAPPED, [2, 3, 0, 1]),
        "either plugin": ("gpu:4", "AutoDetect=full", cards(0, 1, 3, 2), [0, 1, None, None]),
        "another vendor": ("gpu:4", "AutoDetect=rsmi", SWAPPED, [None] * 4),
        "types do not order": ("gpu:v100:2,gpu:a100:2", NVML, MIXED, [0, 1, 2, 3]),
        "one type of two": ("gpu:v100:2", NVML, MIXED, [1, 2, None, None]),
        "the lowest minors": ("gpu:3", NVML, SWAPPED, [0, 2, 3, None]),
        "longest type": ("gpu:a10:1,gpu:a100:1", NVML, cards(0, 1, names=[A100, A10]), [0, 1, None, None]),
        "some files": ("gpu:2", NVML + "Name=gpu File=/dev/nvidia[0,3]", SWAPPED, [1, 2, None, None]),
        "types that fit no card": ("gpu:big:2,gpu:small:2", NVML + SMALL_FIRST, SWAPPED, [2, 3, 0, 1]),
        "a vanished card": ("gpu:4", NVML, cards(0, 2, 3), [None] * 4),
        "slices last": ("gpu:1g.5gb:7,gpu:a100:3", NVML, cards(0, 1, 2, 3, mig=[1]), [0, 2, 3, None]),
        "untyped slices": ("gpu:10", NVML, cards(0, 1, 2, 3, mig=[0]), [1, 2, 3, None]),
        "perhaps no slices": ("gpu:a100:4", NVML, cards(0, 1, 2, 3, mig=[2]), [0, 1, None, None]),
        "nvidia knows no MIG": ("gpu:4", NVIDIA, cards(0, 1, 2, 3, mig=[0]), [0, 1, 2, 3]),
    },
)
def test_autodetect_orders_the_configured_gpus(layout, gres, gres_conf, visible, expected):
    assert placed(layout(gres, gres_conf), visible) == expected


def test_before_23_02_autodetected_slices_hide_the_order(layout):
    node = layout("gpu:a100:3,gpu:3g.20gb:2", NVML)
    assert node.place([2], cards(0, 1, 2, 3, mig=[0]), before_23_02=True)[0].index is None


@table(
    "slurm, cgroup, visible, expected",
    {
        "no constraint": ("", "", SWAPPED, [0, 1, 2, 3]),
        "no task/cgroup": ("TaskPlugin=task/affinity", "ConstrainDevices=yes", SWAPPED, [0, 1, 2, 3]),
        "task/cgroup": ("TaskPlugin=affinity,cgroup", "constraindevices=YES", SWAPPED, [2, 3, 0, 1]),
        "unlike cards": ("", "ConstrainDevices=no", MIXED, [2, 3, 0, 1]),
        "MIG": ("", "", cards(2, 3, 0, 1, mig=[0]), [2, 3, 0, 1]),
        "a lost card": ("", "", cards(2, None, 0, 1), [None] * 4),  # it may be another model
        "RunInJob alone": (IN_JOB, "", SWAPPED, [0, 1, 2, 3]),
    },
)
def test_only_like_unconstrained_cards_go_by_cuda_ordinal(layout, slurm, cgroup, visible, expected):
    assert placed(layout("gpu:4", FOUR, slurm, cgroup), visible) == expected


def test_with_no_files_the_number_is_the_nvml_index(tmp_path):
    node = Layout.read(str(tmp_path / "slurm.conf"), "n02")
    assert placed(node, MIXED, [3, 0, 4, -1]) == [3, 0, None, None]
    assert node.shares(MIXED[0], MIXED) == {}


@table(
    "gres_conf, visible, numbers, expected",
    {
        "by minor": (FOUR, cards(3, 1), [1, 3], [1, 0]),
        "told of only some": (FOUR, cards(3, 1), [1], [1]),
        "not its file": (FOUR, cards(3), [1], [None]),
        "lost": (FOUR, cards(None, 1), [1, 3], [1, 0]),
        "nvml": (NVML, cards(3, 1), [2, 0], [1, 0]),
        "nvidia": (NVIDIA, cards(3, 1), [1, 3], [1, 0]),
        "more cards than numbers": (NVML, cards(0, 1), [1], [None]),
        "the whole node": (NVML, SWAPPED, [2, 3], [2, 3]),
        "the whole node, one lost": (NVIDIA, cards(2, None, 0, 1), [2, 3], [0, 1]),
    },
)
def test_a_hook_inside_the_job_sees_its_gpus_renumbered(layout, gres_conf, visible, numbers, expected):
    assert placed(layout("gpu:4", gres_conf, IN_JOB), visible, numbers) == expected


@table(
    "gres, gres_conf, visible, expected",
    {
        "files": ("gpu:4", FOUR, cards(2, None, 0, 1), [2, 3, 0, 1]),
        "two lost": ("gpu:4", FOUR, cards(2, None, None, 1), [None, 3, 0, None]),
        "three lost": ("gpu:4", FOUR, cards(2, None, None, None), [None, None, 0, None]),
        "lost and vanished": ("gpu:4", FOUR, cards(0, 1, None), [0, 1, None, None]),
        "nvml": ("gpu:a100:4", NVML, cards(2, None, 0, 1), [0, 1, 2, 3]),
        "nvidia": ("gpu:4", NVIDIA, cards(2, None, 0, 1), [2, 3, 0, 1]),
        "the only V100": ("gpu:a100:3,gpu:v100:1", NVML, cards(2, None, 0, 1), [0, 1, 2, 3]),
        "perhaps not Slurm's": ("gpu:a100:3", NVML, cards(0, None, 2, 3), [0, None, None, None]),
        "beside MIG": ("gpu:a100:3,gpu:1g.5gb:7", NVML, cards(0, 1, None, 3, mig=[0]), [1, 2, 3, None]),
    },
)
def test_a_lost_card_costs_only_the_places_that_depend_on_it(layout, gres, gres_conf, visible, expected):
    assert placed(layout(gres, gres_conf), visible) == expected


@table(
    "gres, gres_conf, expected",
    {
        "none": ("gpu:4", FOUR, [None] * 4),
        "even": ("gpu:4,shard:16", NVML, [4, 4, 4, 4]),
        "remainder to nvidia2 and 3": ("gpu:4,shard:10", FOUR, [3, 3, 2, 2]),
        "by file": ("gpu:4,shard:8", FOUR + "\nName=shard Count=8 File=/dev/nvidia[0-1]", [None, None, 4, 4]),
        "counts disagree": ("gpu:4,shard:4", FOUR + "\nName=shard Count=8 File=/dev/nvidia[0-3]", [0] * 4),
        "not in slurm.conf": ("gpu:4", FOUR + "\nName=shard Count=8", [None] * 4),
        "dynamic node": ("", FOUR + "\nName=shard Count=8", [2, 2, 2, 2]),
        "not Slurm's GPUs": ("gpu:2,shard:8", FOUR, [None, None, 4, 4]),
    },
)
def test_shards_are_dealt_over_the_gpus(layout, gres, gres_conf, expected):
    node = layout(gres, gres_conf)
    assert [node.shares(card, SWAPPED).get("shard") for card in SWAPPED] == expected


def test_an_unconstrained_card_has_the_shards_of_the_number_that_leads_to_it(layout):
    node = layout("gpu:4,shard:8", FOUR + "\nName=shard Count=8 File=/dev/nvidia0", cgroup="")
    assert [node.shares(card, SWAPPED) for card in SWAPPED] == [{"shard": 8}, {}, {}, {}]


@pytest.mark.parametrize(("gres", "units"), [("gpu:4,mps:400", 100), ("gpu:4,mps:402", 0), ("mps:400", 0)])
def test_inside_the_job_units_are_divided_by_the_configured_gpus(layout, gres, units):
    assert layout(gres, NVML, IN_JOB).shares(cards(3)[0], cards(3)) == {"mps": units}


T4S_FIRST = "Name=gpu Type=t4 File=/dev/nvidia[0-1]\nName=gpu Type=a100 File=/dev/nvidia[2-3]"
TWO_MODELS = [Card(n, n, "Tesla T4", False, 70) for n in (0, 1)] + [
    Card(n, n, "NVIDIA A100", False, 400) for n in (2, 3)
]


def test_an_unconstrained_job_is_placed_only_where_cuda_gives_it_the_model_that_slurm_meant(layout):
    def alone(node):
        return [node.place([number], TWO_MODELS)[0].index for number in range(4)]

    assert alone(layout("gpu:a100:2,gpu:t4:2", T4S_FIRST, "", "")) == [2, 3, 0, 1]
    assert alone(layout("gpu:t4:2,gpu:a100:2", T4S_FIRST, "", "")) == [None] * 4
    constrained = layout("gpu:t4:2,gpu:a100:2", T4S_FIRST, "TaskPlugin=cgroup", "ConstrainDevices=yes")
    assert alone(constrained) == [0, 1, 2, 3]


def test_a_lost_card_is_taken_to_be_like_the_others_only_where_slurm_gives_its_type(layout):
    visible = [*TWO_MODELS[:2], Card(2, None, None, False)]
    untyped = layout("gpu:3", "Name=gpu File=/dev/nvidia[0-2]", "", "")
    assert untyped.place([0], visible)[0].index is None  # a lost A100 would have been CUDA's first
    typed = layout("gpu:t4:3", "Name=gpu Type=t4 File=/dev/nvidia[0-2]", "", "")
    assert typed.place([0], visible)[0].index == 0
