"""gpu-report"""

from __future__ import annotations

import math
import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from gpu_accounting.cli import choosing, shell
from gpu_accounting.cli.choosing import list_option
from gpu_accounting.core import config as configs
from gpu_accounting.core import jobids
from gpu_accounting.core import site as sites
from gpu_accounting.core.jobids import JobId
from gpu_accounting.report import columns, output, request, sources, text

# The views of the present, with the options that each takes besides --format and --config.
_NODES = ("list_nodes", "free", "partitions", "nodes", "clusters", "models")
_LIVE = ("live", "once", "interval", "jobs")


@click.command(
    "gpu-report",
    context_settings=shell.SETTINGS,
    epilog="Lists take commas. Exit status: 0 reported, 1 nothing to report, 2 usage, 3 the source failed.",
)
@click.option(
    "-j",
    "--job",
    "--jobs",
    "jobs",
    metavar="IDS",
    multiple=True,
    help="Jobs such as 1234, 1234_7, 123+1 or 1234.batch.",
)
@choosing.options
@list_option("--group-by", metavar="KEYS", help=f"Sum by {', '.join(columns.GROUP_KEYS)}.")
@list_option(
    "-o", "--columns", "columns", metavar="COLUMNS", help="Show these columns. A wrong name lists them all."
)
@list_option(
    "--sort", metavar="COLUMNS", help="Figures largest first, text from A; +COLUMN rises and -COLUMN falls."
)
@click.option(
    "--top", type=click.IntRange(1), metavar="N", help="Only the first N rows; without --sort, the most idle."
)
@click.option("--unfold", is_flag=True, help="Show each task of an array.")
@click.option("--processes", is_flag=True, help="With --job, also list each GPU's processes.")
@click.option(
    "--digest",
    type=click.Path(),
    metavar="DIR",
    help="Write a mail here for each user with many idle GPU-hours. Sends nothing.",
)
@click.option(
    "--live",
    is_flag=True,
    help="Show GPUs as top would: those of --job, of the job you are in, or of this node.",
)
@click.option("--once", is_flag=True, help="With --live, print one frame.")
@click.option(
    "--interval", type=click.FloatRange(0.1, 86400), metavar="SECONDS", help="Between frames. [default: 2]"
)
@click.option("--nodes", "list_nodes", is_flag=True, help="Count each node's allocated and free GPUs.")
@click.option("--free", is_flag=True, help="As --nodes, but only those that could take a GPU job now.")
@click.option("--serve-readings", is_flag=True, hidden=True)  # what --live runs on a job's nodes
@click.option("--format", "form", type=click.Choice(output.FORMATS), default="table", show_default=True)
@click.option(
    "--source",
    type=click.Choice(sources.NAMES),
    default="auto",
    show_default=True,
    help="auto takes db if you can read its login, else sacct. - reads sacct -P text from standard input.",
)
@shell.config_option
@shell.version_option
def command(**given: Any) -> int:
    """Show what Slurm jobs' GPUs did. With no option, list your GPU jobs of the last seven days."""
    if given["serve_readings"]:
        from gpu_accounting.node import reader

        reader.serve(os.environ.get("SLURMD_NODENAME", ""))
    ids = jobids.parse(given["jobs"]) if given["jobs"] else []
    _check(given)
    if given["list_nodes"] or given["free"]:
        from gpu_accounting.cli import live

        return live.nodes(given, choosing.chosen(given, bounded=False))
    config = shell.load_config(given["config_path"])
    site = sites.load(config.path, configs.slurm_conf(os.environ))
    for problem in site.problems:
        shell.warn(problem)
    if given["live"]:
        from gpu_accounting.cli import live

        return live.live(given, ids, site)
    name = sources.choose(given["source"], config, named=bool(given["config_path"]))
    source = sources.Source(
        name,
        config,
        shell.warn,
        shell.standard_input() if name == "-" else (),
        shell.counted,
        site.empty_means_idle,
    )
    chosen = choosing.chosen(given, bounded=not ids and name != "-")
    if given["digest"]:
        from gpu_accounting.report import digest

        paths = digest.write(given["digest"], source.selected(chosen, ["user"]), chosen, site, shell.warn)
        print(
            "\n".join(paths) or f"No user has over {site.thresholds.digest_idle_gpu_hours:g} idle GPU-hours."
        )
        return 0 if paths else 1
    answer = request.Request(
        chosen,
        site,
        ids,
        _own(ids),
        group_by=[key.lower() for key in given["group_by"]],
        style=shell.style(),
        **{key: given[key] for key in ("columns", "sort", "top", "processes", "unfold", "form")},
    ).answer(source)
    print(answer.output)
    for remark in answer.remarks:
        print(text.paragraph(remark), file=sys.stderr)
    return 0 if answer.succeeded else 1


def _check(given: dict[str, Any]) -> None:
    context = click.get_current_context()
    typed = {
        option.name: next(name for name in option.opts if name.startswith("--"))
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    }
    for view, allowed in (("live", _LIVE), ("list_nodes", _NODES), ("free", _NODES)):
        others = [flag for name, flag in typed.items() if name not in (*allowed, "form", "config_path")]
        if view in typed and others:
            raise click.UsageError(f"{others[0]} does not go with {typed[view]}")
    if not given["live"] and (given["once"] or given["interval"]):
        raise click.UsageError(f"{typed.get('once') or typed['interval']} goes with --live")
    if given["live"] and given["form"] == "html" and not given["once"]:
        raise click.UsageError("--format html holds one frame, so add --once")
    if given["interval"] and math.isnan(given["interval"]):
        raise click.UsageError("--interval takes a number of seconds")
    if given["processes"] and (not given["jobs"] or given["group_by"]):
        raise click.UsageError("--processes goes with --job, and not with --group-by")
    if given["digest"] and (given["jobs"] or given["group_by"]):
        raise click.UsageError("--digest does not go with --job or --group-by")


def _own(ids: list[JobId]) -> list[JobId]:
    """Those that name the job in which this command runs."""
    job, array, task = (os.environ.get(f"SLURM_{key}_ID") for key in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
    return [
        one
        for one in (ids if job else ())
        if (str(one.number) == job if one.task is None else str(one) == f"{array}_{task}")
    ]


def main() -> None:
    shell.run(command)
