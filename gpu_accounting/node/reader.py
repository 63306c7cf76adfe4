"""The process that reads a node's GPUs for a live view. It changes nothing, and opens no CUDA context.

Every NVML call is made in a thread that can be left behind, and a GPU that hangs is not asked again until
that call has returned.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from gpu_accounting.core import hostlist, notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.record import GpuRecord, Identity, Record
from gpu_accounting.node import nvml, reading, slurmconf
from gpu_accounting.node.environment import device_list
from gpu_accounting.node.gres import Card, Layout
from gpu_accounting.node.owners import NOBODY, owner_of
from gpu_accounting.node.reading import ANOTHER_JOB, NO_JOB, Holder, Now, Question, Reading
from gpu_accounting.node.snapshot import Snapshot, unread
from gpu_accounting.node.sofar import gpus_so_far
from gpu_accounting.node.survey import Inventory, in_turn

_START_PATIENCES = 5  # without persistence mode, starting NVML takes seconds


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
            reader = Reader(Question(*json.loads(question)), node)
            while True:
                for line in reading.encode(reader.read()):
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


class Reader:
    def __init__(self, question: Question, node: str) -> None:
        self._question = question
        self._node = node
        self._numbers = next((list(n) for nodes, n in question.places if hostlist.contains(nodes, node)), [])
        self._layout = Layout.read(slurmconf.locate(os.environ), node)
        self._sluid = (owner_of(os.getpid()) or NOBODY).sluid if question.inside else None
        self._opening: threading.Thread | None = None
        self._started = False
        self._hung: dict[int, Callable[[], bool]] = {}
        # A GPU that stops answering keeps its name and its place.
        self._cards: dict[int, Card] = {}
        self._identities: dict[int, Identity] = {}

    def read(self) -> Reading:
        question, problem = self._question, None
        inventory = self._inventory()
        if isinstance(inventory, Snapshot):
            seen, problem = [_Seen(inventory)] * len(self._numbers), inventory.problem
        else:
            seen = self._look(inventory)
        snapshots = [one.snapshot for one in seen]
        if question.job_id and question.start:
            gpus = gpus_so_far(question.job_id, question.start, snapshots)
        else:
            gpus = tuple(GpuRecord(one.identity, None, notes=one.notes) for one in snapshots)
        now = tuple(one.now._replace(problem=one.snapshot.problem) for one in seen)
        return Reading(Record("", question.job_id, self._node, time.time(), gpus), now, problem)

    def _inventory(self) -> Inventory | Snapshot:
        """Taken afresh each time, so that a GPU that comes back is seen."""
        patience = self._question.patience_seconds
        found: list[Inventory | Snapshot] = [unread(Identity(), notes.TIMEOUT, "NVML does not answer")]
        self._hung = {index: hangs for index, hangs in self._hung.items() if hangs()}

        def take() -> None:
            try:
                self._started = self._started or bool(nvml.start())
                found.append(Inventory(time.monotonic() + 2 * patience, avoid=set(self._hung)))
            except SourceError as error:
                found.append(unread(Identity(), notes.NVML_ERROR, str(error)))

        if not (self._opening and self._opening.is_alive()):
            self._opening = threading.Thread(target=take, daemon=True)
            self._opening.start()
            self._opening.join(patience * (2 if self._started else _START_PATIENCES))
        if isinstance(inventory := found[-1], Inventory):
            for index in inventory.silent:
                self._hung.setdefault(index, partial(_is_silent, inventory, index))
        return inventory

    def _look(self, inventory: Inventory) -> list[_Seen]:
        self._cards.update({card.index: card for card in inventory.cards if card.minor is not None})
        cards = [self._cards.get(card.index, card) for card in inventory.cards]
        wanted = self._own(inventory, cards) if self._question.job_id else self._every(inventory, cards)
        results: list[list[_Seen]] = []
        tasks, pending = [], []

        def read(place: int, device: nvml.Device, number: int | None, done: threading.Event) -> None:
            try:
                parts = [] if self._question.job_id else device.slices()
                results[place] = [self._see(part, cards, None) for part in parts] or [
                    self._see(device, cards, number)
                ]
            finally:
                done.set()

        for place, (found, number) in enumerate(wanted):
            if isinstance(found, Snapshot):
                blank = found
            else:
                blank = unread(found.outline, notes.TIMEOUT, "NVML did not answer in time")
                pending.append((found.card.index, threading.Event()))
                tasks.append(partial(read, place, found, number, pending[-1][1]))
            blank = blank._replace(identity=self._identities.get(place, blank.identity))
            results.append([_Seen(blank, Now(gres_index=number))])
        in_turn(tasks, time.monotonic() + self._question.patience_seconds)
        answers = list(results)
        for index, done in pending:
            if not done.is_set():
                self._hung[index] = partial(_is_unset, done)
        for place, [first, *others] in enumerate(answers):
            if first.snapshot.identity.uuid and not others:
                self._identities[place] = first.snapshot.identity
        return [one for answer in answers for one in answer]

    def _every(
        self, inventory: Inventory, cards: list[Card]
    ) -> Sequence[tuple[nvml.Device | Snapshot, int | None]]:
        whole = self._layout.whole_gpus or range(len(cards))  # MIG slices take numbers too
        placed = self._layout.place(whole, cards, before_23_02=self._question.before_23_02)
        numbers = {one.index: number for number, one in zip(whole, placed)}
        return [(inventory.at(card.index), numbers.get(card.index)) for card in cards]

    def _own(
        self, inventory: Inventory, cards: list[Card]
    ) -> Sequence[tuple[nvml.Device | Snapshot, int | None]]:
        numbers, inside = self._numbers, self._question.inside
        visible = device_list(os.environ.get("CUDA_VISIBLE_DEVICES", "")) if inside else ()
        if len(visible) == len(numbers) and not any(map(str.isdigit, visible)):
            return [(inventory.named(uuid), None) for uuid in visible]
        placed = self._layout.place(numbers, cards, before_23_02=self._question.before_23_02)
        # Slurm counts a job's devices from 0 where its cgroup hides the others.
        unconfined = visible == tuple(map(str, numbers)) and numbers != list(range(len(numbers)))
        if inside and not unconfined and len(cards) == len(numbers) and None in (p.index for p in placed):
            return [(inventory.at(card.index), None) for card in cards]
        why = "cannot tell which GPU has GRES index {}: {}".format
        return [
            (
                unread(Identity(), notes.NVML_ERROR, why(n, reason))
                if index is None
                else inventory.at(index),
                n,
            )
            for n, (index, reason) in zip(numbers, placed)
        ]

    def _see(self, device: nvml.Device, cards: list[Card], number: int | None) -> _Seen:
        divisions = next(iter(self._layout.shares(device.card, cards).values()), None)
        snapshot = device.snapshot(enable_accounting=False)._replace(
            divisions=divisions, unconstrained=self._layout.is_unconstrained
        )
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


def _is_silent(inventory: Inventory, index: int) -> bool:
    return index in inventory.silent


def _is_unset(event: threading.Event) -> bool:
    return not event.is_set()
