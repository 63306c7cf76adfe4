"""Following jobs on the harness, as their owners and the admins do."""

import json

from harness.cluster import NODES

from .host import wait_until


def report(cluster, job, *options, user="alice"):
    """gpu-report's runs. A user gets them through sacct, and root through the database."""
    command = ["gpu-report", "--job", str(job), "--format", "json", *options]
    done = cluster.run("ctl", command, user=user, check=False)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)["jobs"]


def reported(cluster, job, runs=1, seconds=120):
    """The job's runs once every node has reported, which must be the same from both sources."""
    cluster.wait(job)

    def whole():
        found = report(cluster, job)
        lacking = any({"no_record", "missing_nodes"} & set(run["notes"]) for run in found)
        return len(found) == runs and not lacking and found

    found = wait_until(whole, f"the records of job {job}", seconds)
    assert report(cluster, job, "--source", "db", user="root") == found
    return found


def drained(cluster):
    """Each node that Slurm gives a reason for keeping out of use, with the reason."""
    lines = cluster.run("ctl", ["sinfo", "--noheader", "--Node", "--format=%N %E"]).stdout.splitlines()
    reasons = dict(line.split(" ", 1) for line in lines)
    assert set(reasons) == set(NODES)
    return {node: reason for node, reason in reasons.items() if reason != "none"}
