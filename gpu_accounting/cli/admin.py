"""gpu-accounting. Each command has a module, which is loaded only when that command is used."""

from __future__ import annotations

from importlib import import_module

import click

from gpu_accounting.cli import common

MODULES = {
    "demo": "demo",
    "doctor": "doctor",
    "flush": "flush",
    "import": "import_history",
    "init-db": "init_db",
    "install": "install",
    "repair": "repair",
    "run": "run",
    "selftest": "selftest",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        found: click.Command = import_module(f"{__package__}.{MODULES[cmd_name]}").command
        return found


@click.group("gpu-accounting", cls=_LazyGroup, context_settings=common.SETTINGS, invoke_without_command=True)
@common.version_option
@click.pass_context
def command(context: click.Context) -> None:
    """Try out, set up and look after the recording of Slurm jobs' GPU use."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    common.run(command)
