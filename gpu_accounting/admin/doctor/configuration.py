"""The check of our configuration files."""

from __future__ import annotations

from gpu_accounting.admin.doctor.host import Host
from gpu_accounting.admin.doctor.results import Results, SkipError, ok, unknown, warning
from gpu_accounting.site_config import load_site


def config(host: Host) -> Results:
    own = host.config
    for problem in load_site(own.path, host.slurm.path).problems:
        yield warning(str(problem), "mend that line; docs/admins/configuration.md lists the keys")
    if isinstance(own.unreadable, FileNotFoundError) and not host.options.config_path:
        if host.has_gpus is False:
            raise SkipError(f"there is no {own.path}, which only hosts that deliver records need")
        yield warning(
            f"there is no {own.path}, so records only wait in {own.state_dir}", "gpu-accounting install"
        )
        return
    if own.unreadable:
        denied = isinstance(own.unreadable, PermissionError)
        remedy = "sudo gpu-accounting doctor" if denied else "name the configuration with --config"
        yield unknown(f"{own.why_no_database}, so what depends on it is not checked", remedy)
        return
    for problem in own.problems:
        yield warning(str(problem), f"edit {own.path}; docs/admins/configuration.md lists the keys")
    if host.has_gpus is not False and not own.database and not own.forward_dir:
        yield warning(
            f"{own.path} has neither [DATABASE] nor forward_dir, so records only wait in {own.state_dir}",
            f"add one of them to {own.path}",
        )
    cluster = host.slurm.value("ClusterName")
    if cluster and own.cluster and own.cluster.lower() != cluster.lower():
        yield warning(
            f"[CLUSTER] name is {own.cluster} and Slurm's is {cluster}, so reports look in the wrong table",
            f"set name = {cluster} in {own.path}",
        )
    yield ok(own.path)
