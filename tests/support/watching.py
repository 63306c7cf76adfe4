"""A run under watch in simulated time, on a model of one GPU's driver."""

from typing import NamedTuple

from gpu_accounting.formats.record_file import decode_record, encode_record
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.readings import DRIVER_KEEPS, Gauge, Process, Snapshot
from gpu_accounting.model.record import record_of
from gpu_accounting.node.attribute import harvest
from gpu_accounting.node.watcher import checkpoint, watched_run
from gpu_accounting.node.watcher.observation import Observation
from gpu_accounting.slurm.cgroup import Owner
from gpu_accounting.slurm.variables import HookJob

from .samples import START, identity, run

ALICE = 61500
JOB = HookJob("lab", 1234, "n1", ("0",), user="alice", start=START, uid=ALICE)


class Load(NamedTuple):
    """A process. Times are seconds from the run's start."""

    begins: float
    seconds: float
    utilization: int = 80
    mib: int = 1000
    owner: Owner = Owner(1234, step="0")
    uid: int = ALICE
    sm: float = None
    mps_server: bool = False

    @property
    def ends(self):
        return self.begins + self.seconds


class Bench:
    def __init__(self, *loads, note=None, divisions=None, interval=2, job=JOB):
        """With `note` the GPU keeps no accounting, for that reason."""
        self.loads = sorted(enumerate(loads, 100), key=lambda pair: pair[1].ends)
        self.note, self.divisions, self.interval, self.job = note, divisions, interval, job
        self.now = 0
        self.cleared = float("-inf")
        self.prolog = self.snapshot()
        self.run = watched_run.begin(job, [self.prolog], "boot", interval)

    def living(self):
        return {pid: load for pid, load in self.loads if load.begins <= self.now < load.ends}

    def snapshot(self):
        ended = [pair for pair in self.loads if self.cleared < pair[1].ends <= self.now][-DRIVER_KEEPS:]
        living = self.living()
        processes = tuple(
            Process(
                pid,
                round((START + load.begins) * 1e6),
                round(1000 * (min(self.now, load.ends) - load.begins)),
                load.utilization,
                10,
                load.mib,
            )
            for pid, load in [*ended, *living.items()]
        )
        return Snapshot(
            identity(),
            START + self.now,
            None if self.note else processes,
            frozenset(() if self.note else living),
            mps_servers=frozenset(pid for pid, load in living.items() if load.mps_server),
            energy_millijoules=None if self.note == "mig" else round(100_000 * (self.now + 1)),
            power_watts=100,
            divisions=self.divisions,
            notes=frozenset([self.note] if self.note else []),
        )

    def watch(self, until, *, restarts=False):
        while self.now + self.interval <= until:
            self.now += self.interval
            living = self.living()
            utilization = min(100, sum(load.utilization for load in living.values()))
            held = {pid: load.mib for pid, load in living.items()}
            gauge = Gauge(None if self.note == "mig" else utilization, 400 + sum(held.values()), held)
            metered = any(load.sm is not None for _, load in self.loads)
            sm = sum(load.sm for load in living.values()) if metered else None
            look = Observation(self.snapshot(), gauge, sm, sm and sm / 2)
            owners = {pid: (load.owner, load.uid) for pid, load in living.items()}
            self.run = self.run.follow({identity().uuid: look}, owners)
            if restarts:
                self.run = checkpoint.decode(checkpoint.encode(self.run))
        return self

    def record(self, at, now=None):
        """The Epilog's, by way of a checkpoint and the spool."""
        self.now = at
        now = now or self.snapshot()
        gpus = checkpoint.decode(checkpoint.encode(self.run)).finish(
            [now], [harvest(now, self.prolog, None, START)]
        )
        return decode_record(encode_record(record_of(self.job, now.at, gpus, START)))

    def gpu(self, at, shards=0, now=None):
        row = {"gres": {"gpu": 0, "shard": shards}} if shards else {}
        [gpu] = measure_node(self.record(at, now), run(end=START + at, **row)).gpus
        return gpu
