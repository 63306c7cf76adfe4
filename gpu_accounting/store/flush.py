"""One pass over records in the spool: each is delivered, left waiting, or set aside, with the reason."""

from __future__ import annotations

import contextlib
import errno
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpu_accounting import log
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import FormatError, NewerFormatError, SourceError
from gpu_accounting.core.record import INTERIM, Record
from gpu_accounting.spool import ASIDE, DELIVERED, KEEP_DELIVERED_SECONDS, WAITING, Entry, Spool
from gpu_accounting.store.database import StatementError, connect
from gpu_accounting.store.delivery import NO_ROW_DAYS, Delivery, NoRowError, NotYetError, UndeliverableError
from gpu_accounting.store.forward import ForwardDirectory

_BUGS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_INTERIM_SECONDS = 3600
_UNPURGED_SECONDS = 3600  # the shortest PurgeJobAfter
_KEEP_AT_MOST_SECONDS = 30 * 86400  # for a delivered record of a job that slurmctld never forgets


class Outcome(NamedTuple):
    entry: Entry
    shelf: str  # where the record is now
    reason: str = ""


class _Destination(NamedTuple):
    send: Callable[[Entry, Record], bool]  # says whether it had to write
    may_be_overwritten: Callable[[Record], bool] = lambda _: False


class Flush:
    def __init__(self, config: Config, spool: Spool) -> None:
        self._config = config
        self._spool = spool
        self.warnings: list[str] = []
        self.dropped = 0  # set-aside records, each of which is logged

    def everything(self) -> list[Outcome]:
        """Try each waiting record once, and check the delivered ones again."""
        return self.these(self._spool.entries(WAITING) + self._spool.entries(DELIVERED))

    def prepare(self) -> None:
        """Comes first: tidy the spool, and on a collecting host fill it."""
        try:
            self._spool.prepare()
            for entry in self._spool.tidy():
                self.dropped += 1
                log.write(self._spool.directory, f"flush: {entry.name} is dropped: too much is set aside")
        except PermissionError as error:
            remedy = "; run as root" if error.errno == errno.EACCES else ""
            raise SourceError(f"cannot use {error.filename}: {error.strerror}{remedy}") from error
        except OSError as error:  # what a full or read-only disk already holds can still be delivered
            self.warnings.append(f"cannot write to {self._spool.directory}: {error.strerror}")
        if self._config.database and self._config.forward_dir:
            try:
                self.warnings += ForwardDirectory(self._config.forward_dir).collect(self._spool)
            except OSError as error:
                self.warnings.append(f"cannot collect from {self._config.forward_dir}: {error.strerror}")

    def these(self, entries: Sequence[Entry]) -> list[Outcome]:
        outcomes = []
        readable = []
        for entry in entries:
            try:
                self._spool.read(entry)
                readable.append(entry)
            except FileNotFoundError:
                pass  # another flush has moved it
            except NewerFormatError as error:
                outcomes.append(Outcome(entry, entry.shelf, str(error)))
            except (FormatError, OSError) as error:
                outcomes.append(
                    Outcome(entry, ASIDE, f"it is not a record: {getattr(error, 'strerror', error)}")
                )
        outcomes = [self._file(outcome) for outcome in outcomes]
        left = deque(readable)
        # One record can break the connection, so the others get a second one.
        for is_last_try in (False, True):
            connected = False
            try:
                if left:
                    with self._destination(left) as destination:
                        connected = True
                        self._send_all(destination, left, outcomes)
            except SourceError as error:
                count = 1 if connected and not is_last_try else len(left)
                failed = [left.popleft() for _ in range(min(count, len(left)))]
                outcomes += [self._file(Outcome(entry, entry.shelf, str(error))) for entry in failed]
        return outcomes

    def _send_all(self, destination: _Destination, left: deque[Entry], outcomes: list[Outcome]) -> None:
        while left:
            if outcome := self._try(destination, left[0]):
                outcomes.append(self._file(outcome))
            left.popleft()

    @contextlib.contextmanager
    def _destination(self, entries: Iterable[Entry]) -> Iterator[_Destination]:
        if self._config.database or not self._config.forward_dir:
            with connect(self._config) as database:
                delivery = Delivery(database, self._config)
                for entry in entries:
                    with contextlib.suppress(FormatError, OSError):
                        delivery.expect(self._spool.read(entry))
                yield _Destination(lambda _, record: delivery.deliver(record), delivery.may_be_overwritten)
            return
        try:
            directory = ForwardDirectory(self._config.forward_dir)

            def forward(entry: Entry, record: Record) -> bool:
                if entry.shelf == WAITING:
                    directory.send(self._spool, entry)
                return entry.shelf == WAITING

            yield _Destination(forward)
        except OSError as error:
            raise SourceError(f"cannot forward to {self._config.forward_dir}: {error.strerror}") from error

    def _try(self, destination: _Destination, entry: Entry) -> Outcome | None:
        """None if there is nothing to tell: the record was delivered before, or another flush has it."""
        try:
            record = self._spool.read(entry)
            age_seconds = self._spool.age_seconds(entry)
        except FileNotFoundError:
            return None
        if record.kind == INTERIM:
            return self._try_interim(destination.send, entry, record, age_seconds)
        # Asked before the comment is checked, so that nothing can overwrite it after the last check.
        is_due = entry.shelf == DELIVERED and age_seconds >= KEEP_DELIVERED_SECONDS
        must_stay = (
            is_due
            and time.time() - record.epilog_at < _KEEP_AT_MOST_SECONDS
            and destination.may_be_overwritten(record)
        )
        try:
            written = destination.send(entry, record)
        except NoRowError as error:
            if entry.shelf == WAITING and time.time() - record.epilog_at > NO_ROW_DAYS * 86400:
                return Outcome(entry, ASIDE, f"{error}, after {NO_ROW_DAYS} days")
            if entry.shelf == WAITING:
                return Outcome(entry, WAITING, str(error))
            if time.time() - record.epilog_at < _UNPURGED_SECONDS:
                # slurmctld can send a job's messages again, and the first of them takes the row's start away.
                with contextlib.suppress(OSError):
                    self._spool.move(entry, WAITING)
                return Outcome(Entry(WAITING, entry.name), WAITING, str(error))
            written = False  # Slurm has purged it
        except (NotYetError, StatementError) as error:
            return Outcome(entry, entry.shelf, str(error))
        except (UndeliverableError, FormatError) as error:
            return Outcome(entry, ASIDE, str(error))
        except _BUGS as error:
            return Outcome(entry, ASIDE, f"internal error: {error!r}")  # it must not block those behind it
        if entry.shelf == WAITING or written:
            return Outcome(entry, DELIVERED)
        with contextlib.suppress(OSError):
            if must_stay:
                self._spool.mark_delivered(entry)
            elif is_due:
                self._spool.forget(entry)
        return None

    def _try_interim(
        self, send: Callable[[Entry, Record], bool], entry: Entry, record: Record, age_seconds: float
    ) -> Outcome | None:
        """It is never set aside: one that has nowhere to go is dropped, as a better one will come."""
        try:
            written = send(entry, record)
        except (NotYetError, StatementError) as error:
            if age_seconds < _INTERIM_SECONDS:
                return Outcome(entry, WAITING, str(error))
            written = False
        except (UndeliverableError, *_BUGS):
            written = False
        with contextlib.suppress(OSError, FormatError):
            if self._spool.read(entry) == record:  # or else the watcher has put the next in its place
                self._spool.forget(entry)
        return Outcome(entry, DELIVERED) if written else None

    def _file(self, outcome: Outcome) -> Outcome:
        """Make the spool say what became of the record."""
        entry, shelf, reason = outcome
        try:
            if shelf == ASIDE:
                self._spool.set_aside(entry, reason)
            elif shelf == DELIVERED and not reason:
                self._spool.mark_delivered(entry)
            elif shelf == WAITING and reason != self._spool.reason(entry):
                self._spool.explain(entry, reason)
        except OSError as error:
            return Outcome(entry, entry.shelf, f"cannot move it within the spool: {error.strerror}")
        return outcome
