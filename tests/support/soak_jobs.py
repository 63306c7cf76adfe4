"""The soak's jobs, drawn from a seed. Each process's own account of its load goes to /shared/loads."""

from dataclasses import dataclass

LONG_SECONDS = 600  # a load that is meant to be killed

# Runs on each node of a job.
_TO_FILE = "exec >>/shared/loads/$SLURM_JOB_ID.$SLURMD_NODENAME"
_ONE_NODE = [("a100", 1)] * 6 + [("t4", 1)] * 5 + [("a100", 2), ("t4", 2)]
_TWO_NODES = ("--nodes=2", "--ntasks-per-node=1", "--gres=gpu:a100:1")


@dataclass(frozen=True)
class Submission:
    kind: str
    options: tuple
    script: str
    jobs: int = 1  # each task of an array and each part of a heterogeneous job has an id and a row
    then: str = ""  # the command that ends it, once `after_loads` loads have begun
    after_loads: int = 0


def _load(dice, gpu=0, seconds=None):
    """Just after a restart, Slurm 22.05 starts jobs without their GPUs. They must not use another job's."""
    seconds = seconds or dice.randint(50, 500) / 1000
    return (
        f'[ -z "$CUDA_VISIBLE_DEVICES" ] || gpu-load --gpu {gpu} --seconds {seconds}'
        f" --utilization {dice.randint(1, 100)} --memory {dice.randint(1, 3000)}"
    )


def _work(dice, gpus=1, to_file=_TO_FILE):
    """On each GPU no process, one, or several, in turn or together."""
    shapes = [":", "{}", "{}", "{}", "{}; {}", "{} & {} & {}; wait"]
    lines = [dice.choice(shapes).format(*(_load(dice, gpu) for _ in range(3))) for gpu in range(gpus)]
    return "; ".join([to_file, " ".join(f"({line}) &" for line in lines) + " wait"])


def _one_node(dice):
    model, count = dice.choice(_ONE_NODE)
    return Submission("one node", (f"--gres=gpu:{model}:{count}",), _work(dice, count))


def _wide(dice):
    count = dice.choice([3, 4])
    return Submission("three or four GPUs", (f"--gres=gpu:a100:{count}",), _work(dice, count))


def _two_types(dice):
    return Submission("two types", ("--gres=gpu:a100:1,gpu:t4:1",), _work(dice, 2))


def _two_nodes(dice):
    return Submission("two nodes", _TWO_NODES, f"srun sh -c '{_work(dice)}'")


def _array(dice):
    tasks = dice.randint(2, 5)
    options = (f"--array=1-{tasks}", f"--gres=gpu:{dice.choice(['a100', 't4'])}:1")
    return Submission("array", options, _work(dice), jobs=tasks)


def _heterogeneous(dice):
    options = ("--nodelist=n1", "--gres=gpu:a100:1", ":", "--nodelist=n2", "--gres=gpu:t4:1")
    steps = []
    for group in (0, 1):  # in both, SLURM_JOB_ID is the first part's
        to_file = _TO_FILE.replace("$SLURM_JOB_ID", f"$((SLURM_JOB_ID + {group}))")
        steps.append(f"srun --het-group={group} sh -c '{_work(dice, to_file=to_file)}' &")
    return Submission("heterogeneous", options, " ".join(steps) + " wait", jobs=2)


def _requeued(dice):
    first = f"{_load(dice)}; {_load(dice, seconds=LONG_SECONDS)}"
    script = f'{_TO_FILE}; if [ -z "$SLURM_RESTART_COUNT" ]; then {first}; else {_load(dice)}; fi'
    return Submission("requeued", ("--gres=gpu:a100:1",), script, then="scontrol requeue", after_loads=2)


def _cancelled(dice):
    script = f"srun sh -c '{_TO_FILE}; {_load(dice)}; {_load(dice, seconds=LONG_SECONDS)}'"
    return Submission("cancelled on two nodes", _TWO_NODES, script, then="scancel", after_loads=4)


def _shard(dice):
    return Submission("shard", (f"--gres=shard:{dice.randint(1, 2)}",), _work(dice))


def _cpu_only(dice):
    return Submission("CPU only", (), f"sleep {dice.randint(0, 500) / 1000}")


_WEIGHTS = {
    _one_node: 44,
    _array: 10,
    _cpu_only: 24,
    _shard: 14,
    _two_nodes: 4,
    _wide: 2,
    _two_types: 2,
    _heterogeneous: 2,
    _requeued: 3,
    _cancelled: 3,
}


def draw(dice, jobs):
    """Every kind at least once, and then more until there are that many jobs."""
    drawn = [make(dice) for make in _WEIGHTS]
    while sum(submission.jobs for submission in drawn) < jobs:
        [make] = dice.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        drawn.append(make(dice))
    dice.shuffle(drawn)
    return drawn
