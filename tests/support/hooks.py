"""A job through both hooks, on stand-in GPUs."""


def job(node, work=lambda: None, **options):
    """Prolog, the job's work, Epilog. Returns the GPUs of the newest record."""
    node.hook("prolog", **options)
    work()
    node.hook("epilog", **options)
    return max(node.records(), key=lambda record: record.epilog_at).gpus


def pids(gpu):
    return None if gpu.processes is None else [process.pid for process in gpu.processes]
