"""What a live view asks of a node, what it is told, and how both travel through srun."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_accounting.formats.codec import JsonArray, NotValid, or_null, tuple_of
from gpu_accounting.formats.record_file import decode_record, encode_record
from gpu_accounting.model.record import Record

NO_JOB = 0
ANOTHER_JOB = -1  # one that Slurm names by its SLUID alone

# It tells our lines from a TaskProlog's, and from those of a release that words them otherwise.
TAG = "gpu-reading-1"
# srun cuts lines at 1,024 bytes, and lets other nodes' output in between the pieces.
_PIECE_BYTES = 700
_MOST_PIECES = 10_000


class Question(NamedTuple):
    job_id: int  # NO_JOB asks for every GPU
    start: float  # 0 if it is not known
    places: Sequence[tuple[str, Sequence[int]]]  # host lists, each with the job's GRES indexes there
    inside: bool  # the agent runs in the job, whose cgroup may hide other GPUs and renumber the rest
    before_23_02: bool
    timeout_seconds: float


class Holder(NamedTuple):
    """A process that is on a GPU now."""

    pid: int
    job_id: int | None  # None: it has gone, or cannot be seen
    memory_mib: int | None


class Now(NamedTuple):
    utilization: int | None = None
    memory_used_mib: int | None = None
    temperature_celsius: int | None = None
    power_watts: int | None = None
    holders: tuple[Holder, ...] | None = None
    gres_index: int | None = None
    problem: str | None = None


class NodeReading(NamedTuple):
    record: Record
    now: tuple[Now, ...]  # for each of the record's GPUs
    problem: str | None = None  # why no GPU could be read


# Nodes and login hosts are upgraded at different times, so these change only with the TAG.
_QUESTION = JsonArray(Question, "job_id start places inside before_23_02 timeout_seconds")
_EACH_NOW = tuple_of(
    JsonArray(
        Now,
        "utilization memory_used_mib temperature_celsius power_watts holders gres_index problem",
        holders=or_null(tuple_of(JsonArray(Holder, "pid job_id memory_mib"))),
    )
)


def encode_question(question: Question) -> bytes:
    return json.dumps(_QUESTION.write(question)).encode() + b"\n"


def decode_question(line: bytes) -> Question:
    return _QUESTION.read(json.loads(line))


def encode(reading: NodeReading) -> list[bytes]:
    """Lines of the tag, the node and a piece. An empty piece ends them."""
    data = json.dumps(
        [encode_record(reading.record).decode(), _EACH_NOW.write(reading.now), reading.problem]
    ).encode()
    pieces = [data[first : first + _PIECE_BYTES] for first in range(0, len(data), _PIECE_BYTES)]
    return [b"%s %s %s\n" % (TAG.encode(), reading.record.node.encode(), piece) for piece in [*pieces, b""]]


class Decoder:
    """Puts readings together again from the mingled output of several nodes.

    Root reads what a job's owner runs, so other nodes are ignored, and what is held is bounded.
    """

    def __init__(self, nodes: Iterable[str]) -> None:
        self.gone: set[str] = set()  # nodes that have sent the tag and their name alone, as a step does last
        self._rest = b""
        self._pieces: dict[bytes, list[bytes]] = {node.encode(): [] for node in nodes}

    def feed(self, output: bytes) -> list[NodeReading]:
        *lines, rest = (self._rest + output).split(b"\n")
        self._rest, readings = rest[-2 * _PIECE_BYTES :], []
        for line in lines:
            node, found, piece = line.partition(f"{TAG} ".encode())[2].partition(b" ")
            if (pieces := self._pieces.get(node)) is None:
                continue
            if not found:
                self.gone.add(node.decode())
            elif piece and len(pieces) < _MOST_PIECES:
                pieces.append(piece[:_PIECE_BYTES])
            elif not piece:
                reading, self._pieces[node] = _decode(b"".join(pieces)), []
                readings += [reading] if reading and reading.record.node.encode() == node else []
        return readings


def _decode(data: bytes) -> NodeReading | None:
    """None for a reading that arrives damaged, which costs its node one frame."""
    try:
        record, values, problem = json.loads(data)
        return NodeReading(decode_record(record.encode()), _EACH_NOW.read(values), problem)
    except (NotValid, ValueError, TypeError, AttributeError):
        return None
