"""One pass over records in the spool: each is delivered, left waiting, or set aside, with the reason."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import FormatError, NewerFormatError, SourceError
from gpu_accounting.core.record import INTERIM, Record
from gpu_accounting.spool import ASIDE, DELIVERED, KEEP_DELIVERED_SECONDS, WAITING, Entry, Spool
from gpu_accounting.store.database import StatementError, connect
from gpu_accounting.store.delivery import NO_ROW_DAYS, Delivery, NoRowError, NotYetError, UndeliverableError
from gpu_accounting.store.forward import ForwardDirectory

_INTERIM_SECONDS = 3600
_ISOLATION_WARNING = (
    "the database has innodb_snapshot_isolation on, under which any other writer can make slurmdbd lose rows"
    " or exit, above all with CommitDelay; switch it off, as Slurm's manual requires"
)


class Outcome(NamedTuple):
    entry: Entry
    shelf: str  # where the record is now
    reason: str = ""


class Flush:
    def __init__(self, config: Config, spool: Spool, *, patient: bool = False) -> None:
        self._config = config
        self._spool = spool
        self._patient = patient
        self.warnings: list[str] = []

    def everything(self) -> list[Outcome]:
        """Try each waiting record once, and check the delivered ones again."""
        return self.these(self._spool.entries(WAITING) + self._spool.entries(DELIVERED))

    def prepare(self) -> None:
        """Comes first: tidy the spool, and on a collecting host fill it."""
        try:
            self._spool.prepare()
            self.warnings += [
                f"{entry.name} is dropped: too many records are set aside" for entry in self._spool.tidy()
            ]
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
        done = 0
        try:
            with self._destination() if readable else contextlib.nullcontext(None) as send:
                for entry in readable:
                    if send and (outcome := self._try(send, entry)):
                        outcomes.append(self._file(outcome))
                    done += 1
        except SourceError as error:
            outcomes += [self._file(Outcome(entry, entry.shelf, str(error))) for entry in readable[done:]]
        return outcomes

    @contextlib.contextmanager
    def _destination(self) -> Iterator[Callable[[Entry, Record], bool]]:
        """A function that sends one record on, and says whether it had to write."""
        if self._config.database or not self._config.forward_dir:
            with connect(self._config) as database:
                if not self._patient and database.has_snapshot_isolation():
                    self.warnings.append(_ISOLATION_WARNING)
                delivery = Delivery(database, self._config, patient=self._patient)
                yield lambda entry, record: delivery.deliver(record)
            return
        try:
            directory = ForwardDirectory(self._config.forward_dir)

            def forward(entry: Entry, record: Record) -> bool:
                if entry.shelf == WAITING:
                    directory.send(self._spool, entry)
                return entry.shelf == WAITING

            yield forward
        except OSError as error:
            raise SourceError(f"cannot forward to {self._config.forward_dir}: {error.strerror}") from error

    def _try(self, send: Callable[[Entry, Record], bool], entry: Entry) -> Outcome | None:
        """None if there is nothing to tell: the record was delivered before, or another flush has it."""
        try:
            record = self._spool.read(entry)
            age_seconds = self._spool.age_seconds(entry)
        except FileNotFoundError:
            return None
        if record.kind == INTERIM:
            return self._try_interim(send, entry, record, age_seconds)
        try:
            written = send(entry, record)
        except NoRowError as error:
            if entry.shelf == WAITING and time.time() - record.epilog_at > NO_ROW_DAYS * 86400:
                return Outcome(entry, ASIDE, f"{error}, after {NO_ROW_DAYS} days")
            if entry.shelf == WAITING:
                return Outcome(entry, WAITING, str(error))
            written = False  # Slurm has purged it
        except (NotYetError, StatementError) as error:
            return Outcome(entry, entry.shelf, str(error))
        except (UndeliverableError, FormatError) as error:
            return Outcome(entry, ASIDE, str(error))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            return Outcome(entry, ASIDE, f"internal error: {error!r}")  # it must not block those behind it
        if entry.shelf == WAITING or written:
            return Outcome(entry, DELIVERED)
        if age_seconds >= KEEP_DELIVERED_SECONDS:
            with contextlib.suppress(OSError):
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
        except (UndeliverableError, ArithmeticError, LookupError, TypeError, ValueError):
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
