"""A made-up history, as the driver shows it to the real hooks and watcher, up to the run's figures."""

from gpu_accounting.formats.record_file import decode_record, encode_record
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.readings import DRIVER_KEEPS, Gauge, Identity, Process, Snapshot
from gpu_accounting.model.record import NODE_LOST
from gpu_accounting.model.usage import Usage
from gpu_accounting.node import prolog_epilog
from gpu_accounting.node.watcher import checkpoint, watched_run
from gpu_accounting.node.watcher.observation import Observation
from gpu_accounting.report.summary import Summary
from gpu_accounting.slurm.cgroup import Owner
from gpu_accounting.slurm.variables import HookJob

from .histories import BOOT
from .samples import START, run

LOOKS = 60
PROLOG_AT = 0.3
EPILOG_DELAY = 0.5


class Driver:
    def __init__(self, history):
        self.history = history

    def wall(self, at):
        stepped_at, ahead = self.history.step
        return START + at + (ahead if at < stepped_at else 0)

    def recorded(self, card, at):
        """The finished workers in order of exit, and the living ones."""
        kept = [worker for worker in card.workers if card.has_record(worker, at)]
        return [one for one in kept if one.ends <= at][-DRIVER_KEEPS:], [one for one in kept if one.ends > at]

    def snapshot(self, place, at, *, is_hook=True):
        card = self.history.cards[place]
        if at >= card.lost_at:
            return Snapshot(Identity(place), self.wall(at), notes=frozenset({"nvml_error"}))
        finished, living = self.recorded(card, at)
        joules, watts, *_ = card.state(at)
        joules -= card.state(card.reset_at)[0] if at >= card.reset_at else 0
        is_off = card.off[0] <= at < card.off[1]
        snapshot = Snapshot(
            Identity(place, place, f"GPU-{place}", None, "GPU", 40960, card.limit_watts),
            self.wall(at),
            energy_millijoules=round(1000 * joules) if card.has_energy else None,
            power_watts=round(watts),
            uptime=at - (self.history.reboot_at if at >= self.history.reboot_at else BOOT),
        )
        if is_off and not is_hook:
            return snapshot._replace(notes=frozenset({"accounting_off"}))
        running = frozenset(worker.pid for worker in living)
        return snapshot._replace(
            processes=tuple(self._process(card, worker, at) for worker in [*finished, *living]),
            running=running,
            switched_on=is_off,
            unaccounted=frozenset(self.present(card, at)) - running,
        )

    def present(self, card, at):
        return {worker.pid: worker for worker in card.workers if worker.begins <= at < worker.ends}

    def _process(self, card, worker, at):
        until = min(at, worker.ends)
        percent = 100 * worker.work(until) / max(1e-9, until - worker.begins)
        start = self.wall(worker.begins)
        milliseconds = max(0, round(1000 * (self.wall(until) - start)))
        exact = percent if card.is_exact else None
        return Process(worker.pid, round(start * 1e6), milliseconds, int(percent), 0, 500, None, exact)

    def look(self, place, at, since):
        card = self.history.cards[place]
        *_, work, rate = card.state(at)
        held = dict.fromkeys(self.present(card, at), 500)
        mean = None if since is None else round(100 * (work - card.state(since)[2]) / (at - since), 6)
        gauge = Gauge() if at >= card.lost_at else Gauge(round(100 * rate), 500 * len(held), held, mean)
        return Observation(self.snapshot(place, at, is_hook=False), gauge)


class Memory:
    """Stands for the node's state directory."""

    def __init__(self):
        self.opened = self.before_reboot = None
        self.harvests = []

    def reboot(self):
        self.opened, self.before_reboot, self.harvests = None, self.opened, []

    def prolog(self, job):
        return self.opened

    def prolog_before_reboot(self, job):
        return self.before_reboot

    def save_prolog(self, visit):
        self.opened = visit

    def close_prolog(self, job):
        self.opened = None

    def last_harvests(self):
        return self.harvests

    def save_harvest(self, visit):
        self.harvests = [visit]


class Handover:
    """Stands for the watcher's process and files."""

    def __init__(self, driver, job):
        self.driver, self.job = driver, job

    def request(self, prolog):
        history = self.driver.history
        interval = history.seconds / LOOKS
        self.run = watched_run.begin(self.job, prolog, "boot", interval)
        since = PROLOG_AT
        for at in (number * interval for number in range(1, LOOKS)):
            if at >= history.reboot_at or not any(first <= at < last for first, last in history.watched):
                since = None
                continue
            looks = {
                f"GPU-{place}": self.driver.look(place, at, since) for place in range(len(history.cards))
            }
            owners = {
                pid: (Owner(self.job.job_id if worker.is_own else 1, step="0"), 1000)
                for card in history.cards
                for pid, worker in self.driver.present(card, at).items()
            }
            self.run, since = self.run.follow(looks, owners), at

    def take_over(self, prolog):
        return True

    def finish(self, snapshots, gpus):
        return checkpoint.decode(checkpoint.encode(self.run)).finish(snapshots, gpus)

    def close(self):
        pass


def replay(history):
    driver, memory, records = Driver(history), Memory(), []
    places = range(len(history.cards))

    def reading(at):
        return lambda _: [driver.snapshot(place, at) for place in places]

    job = HookJob("lab", 1234, "n1", tuple(map(str, places)), uid=1000)
    if history.earlier_epilog:
        prolog_epilog.epilog(job._replace(job_id=1), reading(history.earlier_epilog), memory, lambda _: None)
    if history.knows_start:
        job = job._replace(start=START, end=START + history.seconds)
    watch = Handover(driver, job) if history.watched else None
    if history.has_prolog:
        prolog_epilog.prolog(job, reading(PROLOG_AT), memory, watch)
    if history.reboot_at < history.seconds:
        memory.reboot()
        if watch:
            records.append(watch.run.record(NODE_LOST))
    if not records:
        prolog_epilog.epilog(job, reading(history.seconds + EPILOG_DELAY), memory, records.append, watch)
    slurms = run(gpus=len(places), end=START + history.seconds)
    return Summary(
        slurms, Usage().merge(slurms, measure_node(decode_record(encode_record(records[0])), slurms))
    )
