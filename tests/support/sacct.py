"""A stand-in for sacct that prints chosen lines, for what a real cluster cannot readily be made to say."""

import json
import sys

from gpu_accounting.core.measure import measure_node
from gpu_accounting.formats import styles

from .samples import END, START, record, run

PROGRAM = """
import json, os, sys
sys.stdout.reconfigure(encoding="utf-8")
options = dict(word[2:].split("=", 1) for word in sys.argv[1:] if word.startswith("--"))
assert os.environ["SLURM_TIME_FORMAT"] == "%s"
numbers = {word.replace("+", "_").split("_")[0] for word in options["jobs"].split(",")}
for line in json.load(open(sys.argv[0] + ".json")):
    if {line["JobIDRaw"], line["JobID"].replace("+", "_").split("_")[0]} & numbers:
        print(options["delimiter"].join(line[name] for name in options["format"].split(",")))
"""


def comment_of(*gpus, **fields):
    """The comment that delivery writes for one node's GPUs."""
    one = run(gpus=len(gpus) or 1, **fields)
    return styles.merge("", one, [measure_node(record(*gpus), one)], "json")


def line(job="1234", *, start=START, end=END, **fields):
    values = {
        "Cluster": "lab",
        "JobID": job,
        "JobIDRaw": job.partition("_")[0],
        "User": "alice",
        "Account": "physics",
        "Partition": "gpu",
        "QOS": "normal",
        "State": "COMPLETED",
        "Submit": START - 1,
        "Start": start or "Unknown",
        "End": end or "Unknown",
        "ElapsedRaw": end - start if start and end else 0,
        "NodeList": "n1" if start else "None assigned",
        "AllocTRES": "billing=8,cpu=8,gres/gpu=1,mem=64G,node=1" if start else "",
        "JobName": "train",
        "AdminComment": "",
        **fields,
    }
    return {key: str(value) for key, value in values.items()}


def install(host, *lines, program=f"#!{sys.executable}\n{PROGRAM}"):
    path = host.directory / "bin/sacct"
    path.write_text(program)
    path.chmod(0o755)
    path.with_suffix(".json").write_text(json.dumps(lines))
    host.environment["PATH"] = str(path.parent)
