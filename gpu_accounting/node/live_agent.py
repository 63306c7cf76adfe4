"""The process that reads a node's GPUs for a live view. It changes nothing, and opens no CUDA context."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from gpu_accounting.errors import Code, SourceError
from gpu_accounting.gpu import backend
from gpu_accounting.gpu.backend import Device, Unreadable
from gpu_accounting.gpu.inventory import Inventory, snapshot_for_slurm
from gpu_accounting.model import notes
from gpu_accounting.model.arithmetic import SKEW_LIMIT_SECONDS
from gpu_accounting.model.readings import Identity, Snapshot
from gpu_accounting.model.record import GpuRecord, Record
from gpu_accounting.node import live_protocol
from gpu_accounting.node.attribute import HookSnapshots, harvest_all
from gpu_accounting.node.live_protocol import ANOTHER_JOB, NO_JOB, Holder, NodeReading, Now, Question
from gpu_accounting.node.watcher import checkpoint_files
from gpu_accounting.node.watcher.observation import Observation
from gpu_accounting.node.watcher.watched_run import WatchedRun
from gpu_accounting.slurm import cgroup, conf, hostlist, variables
from gpu_accounting.slurm.cgroup import NOBODY, owner_of
from gpu_accounting.slurm.gpu_order import Card, Layout
from gpu_accounting.system.timeouts import Caller

# In multiples of the time that one GPU gets. Without persistence mode, the driver takes seconds to start.
_OPEN_TIMES, _START_TIMES = 2, 5


class _Seen(NamedTuple):
    snapshot: Snapshot
    now: Now = Now()


def serve(node: str) -> NoReturn:
    """Answer the question on standard input, and again whenever more comes.

    It leaves as soon as its input ends, even in a slow reading: a step that had to be killed would show in
    its job's derived exit code.
    """
    wanted = threading.Event()

    def answer(question: bytes) -> None:
        try:
            agent = Agent(live_protocol.decode_question(question), node)
            while True:
                for line in live_protocol.encode(agent.read()):
                    os.write(1, line)
                wanted.wait()
                wanted.clear()
        except Exception as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(1)

    with open(0, "rb") as asked:
        threading.Thread(target=answer, args=[asked.readline()], daemon=True).start()
        while asked.read1():
            wanted.set()
    os._exit(0)


class Agent:
    def __init__(self, question: Question, node: str) -> None:
        self._question = question
        self._node = node
        self._numbers = next((list(n) for nodes, n in question.places if hostlist.contains(nodes, node)), [])
        self._layout = Layout.read(conf.locate(os.environ), node)
        self._sluid = (owner_of(os.getpid()) or NOBODY).sluid if question.inside else None
        self._caller = Caller()  # a GPU that hangs is not asked again until that call has returned
        self._started = False
        # A GPU that stops answering keeps its name and its place.
        self._cards: dict[int, Card] = {}
        self._identities: dict[int, Identity] = {}

    def read(self) -> NodeReading:
        question, problem = self._question, None
        try:
            seen = self._look(self._inventory())
        except SourceError as error:
            problem = str(error)
            note = notes.TIMEOUT if error.code is Code.TIMEOUT else notes.NVML_ERROR
            seen = [_Seen(Unreadable(Identity(), note, problem).snapshot())] * len(self._numbers)
        snapshots = [one.snapshot for one in seen]
        if question.job_id and question.start:
            gpus = _gpus_so_far(question.job_id, question.start, snapshots)
        else:
            gpus = tuple(GpuRecord(one.identity, None, notes=one.notes) for one in snapshots)
        now = tuple(one.now._replace(problem=one.snapshot.problem) for one in seen)
        return NodeReading(Record("", question.job_id, self._node, time.time(), gpus), now, problem)

    def _inventory(self) -> Inventory:
        """Open the GPUs afresh each time, so that one that comes back is seen."""
        driver, seconds = backend.driver(), self._question.timeout_seconds

        def take() -> Inventory:
            self._started = self._started or bool(driver.start())
            return Inventory(time.monotonic() + _OPEN_TIMES * seconds, self._caller)

        until = time.monotonic() + seconds * (_OPEN_TIMES if self._started else _START_TIMES)
        return self._caller.call(driver.name, take, until)

    def _look(self, inventory: Inventory) -> list[_Seen]:
        self._cards.update({card.index: card for card in inventory.cards if card.minor is not None})
        cards = [self._cards.get(card.index, card) for card in inventory.cards]
        wanted = self._own(inventory, cards) if self._question.job_id else self._every(inventory, cards)
        numbers = [number for _, number in wanted]

        def read(place: int, device: Device) -> list[_Seen]:
            if isinstance(device, Unreadable):
                device = Unreadable(self._identities.get(place, device.outline), device.note, device.problem)
            slices = [] if self._question.job_id else device.slices()
            return [self._see(one, cards, None) for one in slices] or [
                self._see(device, cards, numbers[place])
            ]

        until = time.monotonic() + self._question.timeout_seconds
        answers = inventory.read_each([device for device, _ in wanted], read, until)
        for place, [first, *others] in enumerate(answers):
            if first.snapshot.identity.uuid and not others:
                self._identities[place] = first.snapshot.identity
        return [one for answer in answers for one in answer]

    def _every(self, inventory: Inventory, cards: list[Card]) -> list[tuple[Device, int | None]]:
        """Each GPU of the node, with its GRES index."""
        whole = self._layout.whole_gpus or range(len(cards))  # MIG slices take numbers too
        placed = self._layout.place(whole, cards, before_23_02=self._question.before_23_02)
        numbers = {one.index: number for number, one in zip(whole, placed)}
        return [(inventory.at(card.index), numbers.get(card.index)) for card in cards]

    def _own(self, inventory: Inventory, cards: list[Card]) -> list[tuple[Device, int | None]]:
        """Each GPU of the job, with its GRES index."""
        numbers, inside = self._numbers, self._question.inside
        visible = variables.visible_devices(os.environ) if inside else ()
        if len(visible) == len(numbers) and not any(map(str.isdigit, visible)):
            return [(inventory.named(uuid), None) for uuid in visible]
        placed = self._layout.place(numbers, cards, before_23_02=self._question.before_23_02)
        # Slurm counts a job's devices from 0 where its cgroup hides the others.
        unconfined = visible == tuple(map(str, numbers)) and numbers != list(range(len(numbers)))
        if inside and not unconfined and len(cards) == len(numbers) and None in (p.index for p in placed):
            return [(inventory.at(card.index), None) for card in cards]
        return [(inventory.placed(number, placement), number) for number, placement in zip(numbers, placed)]

    def _see(self, device: Device, cards: list[Card], number: int | None) -> _Seen:
        snapshot = snapshot_for_slurm(device, self._layout, cards)
        gauge = device.gauge()
        holders = tuple(Holder(pid, self._job_of(pid), mib) for pid, mib in (gauge.processes or {}).items())
        now = Now(
            gauge.utilization,
            gauge.memory_used_mib,
            device.temperature_celsius(),
            snapshot.power_watts,
            None if gauge.processes is None else holders,
            number,
        )
        return _Seen(snapshot, now)

    def _job_of(self, pid: int) -> int | None:
        owner = owner_of(pid)
        if owner is None or owner.job_id:
            return owner and owner.job_id
        if owner.sluid is None:
            return NO_JOB
        if self._sluid is None:
            return None
        return self._question.job_id if owner.sluid == self._sluid else ANOTHER_JOB


def _gpus_so_far(job_id: int, start: float, snapshots: Sequence[Snapshot]) -> tuple[GpuRecord, ...]:
    """What an Epilog would record of these GPUs now. It changes nothing, and needs no privilege."""
    runs = [run for run in checkpoint_files.published(job_id) if run.began >= start - SKEW_LIMIT_SECONDS]
    unwatched = harvest_all([HookSnapshots(now) for now in snapshots], start, has_ended=False)
    return tuple(
        _watched(runs, now) or gpu._replace(notes=gpu.notes - {notes.NO_PROLOG})
        for now, gpu in zip(snapshots, unwatched)
    )


def _watched(runs: Sequence[WatchedRun], now: Snapshot) -> GpuRecord | None:
    for run in reversed(runs):
        for gpu in run.gpus:
            if gpu.looks and gpu.prolog.identity.uuid == now.identity.uuid:
                alone = run._replace(gpus=[gpu])
                if now.at > gpu.tracks[0].at:  # the watcher may have looked since the snapshot was taken
                    alone = alone.follow({now.identity.uuid: Observation(now)}, cgroup.of_all(now.running))
                return alone.gpus[0].so_far()
    return None
