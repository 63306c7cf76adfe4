"""Which jobs slurmctld still holds. It sends the end of each of them to slurmdbd again whenever it starts."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable

from gpu_accounting.config import Config
from gpu_accounting.errors import Code, SourceError
from gpu_accounting.slurm import commands

# On a host that cannot ask, a job is taken to be held for this long after its end. Slurm's default is 300 s.
UNASKED_SECONDS = 3600
_ANSWER_SECONDS = 10
_MOST_NAMED = 2000


class Controller:
    """Asks slurmctld which jobs it holds, once for each cluster in a pass."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._expected: defaultdict[str, set[int]] = defaultdict(set)
        self._answers: dict[str, set[int] | SourceError] = {}

    def expect(self, cluster: str, job_ids: Iterable[int]) -> None:
        """Name the jobs of the pass beforehand."""
        self._expected[cluster].update(job_ids)

    def why_held(self, cluster: str, job_id: int, ended_seconds: float) -> str | None:
        """None once slurmctld has forgotten a job that ended so long ago."""
        if cluster not in self._answers or job_id not in self._expected[cluster]:
            self.expect(cluster, [job_id])
            self._answers[cluster] = self._ask(cluster)
        answer = self._answers[cluster]
        if isinstance(answer, SourceError) and answer.code is not Code.NOT_INSTALLED:
            return f"slurmctld cannot be asked whether it has forgotten the job: {answer.cause}"
        if isinstance(answer, set) and job_id in answer:
            return "slurmctld still holds the job"
        # PrivateData hides jobs from all but root.
        if ended_seconds < UNASKED_SECONDS and (isinstance(answer, SourceError) or os.geteuid()):
            return "this host cannot ask slurmctld, and so waits for an hour after the job's end"
        return None

    def _ask(self, cluster: str) -> set[int] | SourceError:
        try:
            return held_jobs(self._config, cluster, self._expected[cluster])
        except SourceError as error:
            return error


def held_jobs(config: Config, cluster: str, job_ids: set[int]) -> set[int]:
    # Naming the cluster goes through slurmdbd. So there is no answer while messages queue up for that.
    command = ["squeue", "--noheader", "--all", "--states=all", "--format=%A", f"--clusters={cluster}"]
    if len(job_ids) <= _MOST_NAMED:
        command.append(f"--jobs={','.join(map(str, sorted(job_ids)))}")
    # That one of several jobs is unknown would say nothing of the others.
    ask = commands.ask_if_known if len(job_ids) == 1 else commands.ask
    lines = ask(*command, config=config, seconds=_ANSWER_SECONDS).splitlines()
    return {int(line) for line in lines if line.strip().isdecimal()}
