"""Records and runs with round figures. A run lasts 1,000 s from START unless told otherwise."""

from gpu_accounting.model.readings import Identity, Process
from gpu_accounting.model.record import GpuRecord, Record
from gpu_accounting.slurm.runs import Row, Run

START = 1_700_000_000
END = START + 1000


def process(utilization=80, *, begins=0, seconds=1000, mib=4096, pid=100, start=START):
    return Process(pid, round((start + begins) * 1e6), round(seconds * 1000), utilization, 10, mib)


def identity(index=0, node="n1"):
    uuid = f"GPU-{node:0>8}-0000-0000-0000-{index:012}"
    return Identity(index, index, uuid, f"03238{node[1:]:0>5}{index:03}", "NVIDIA A100-SXM4-40GB", 40960, 400)


def gpu(*processes, index=0, node="n1", joules=100_000, **fields):
    return GpuRecord(identity(index, node), tuple(processes), joules * 1000)._replace(**fields)


def record(*gpus, job_id=1234, node="n1", start=START, end=END, cluster="lab", **fields):
    """By default one GPU, which one process kept 80 % busy throughout."""
    gpus = gpus or (gpu(process(start=start, seconds=end - start), node=node),)
    return Record(cluster, job_id, node, end + 0.25, gpus, user="alice", start=start)._replace(**fields)


def row(*, gpus=1, nodes="n1", start=START, end=END, **fields):
    values = {
        "cluster": "lab",
        "job_id": 1234,
        "state": "COMPLETED",
        "submit": start - 1,
        "gres": {"gpu": gpus},
    }
    return Row(start=start, end=end, nodelist=nodes, **{"name": "train", "user": "alice", **values, **fields})


def run(**fields):
    return Run((row(**fields),))
