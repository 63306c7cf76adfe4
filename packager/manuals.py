"""Man pages and shell completions, from the click commands, docs/admins/configuration.md and man/.

This runs in a process of its own, on the staged code.
"""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
from click import shell_completion

from gpu_accounting import __version__
from gpu_accounting.cli.common import completion_variable

from . import roff
from .tools import write
from .tree import DOCS, HERE, SHIPPED

_COMPLETIONS = [
    (shell_completion.BashComplete, "bash-completion/completions/{}"),
    (shell_completion.FishComplete, "fish/vendor_completions.d/{}.fish"),
    (shell_completion.ZshComplete, "zsh/vendor-completions/_{}"),  # where Debian's zsh looks
    (shell_completion.ZshComplete, "zsh/site-functions/_{}"),  # and RHEL's
]


class Page(NamedTuple):
    name: str
    section: int
    summary: str
    markdown: str


def main(directory: str) -> None:
    root = Path(directory)
    pages = list(_configuration((root / DOCS / "docs/admins/configuration.md").read_text("utf-8")))
    for name, command in _click_commands(root).items():
        pages += _command(click.Context(command, info_name=name, **command.context_settings))
        for kind, path in _COMPLETIONS:
            shell = kind(command, {}, name, completion_variable(name))
            # source() would ask the build host's bash for its version.
            script = shell.source_template % shell.source_vars()
            # This holds only for the first Tab of an autoloaded file, so the second would do nothing.
            script = script.replace("$zsh_eval_context[-1] == loadautofunc", f"$funcstack[1] == _{name}")
            write(root / "usr/share" / path.format(name), script)
    for file in sorted((HERE / "man").glob("*.md")):
        summary, _, markdown = file.read_text("utf-8").partition("\n")
        pages.append(Page(file.stem, 1, summary, markdown))
    for page in pages:
        others = sorted(f"`{other.name}`({other.section})" for other in pages if other is not page)
        markdown = f"{page.markdown}\n\n## See also\n\n{', '.join(others)}\n\nThe manual is in /{DOCS}."
        text = roff.page(page.name, page.section, __version__, page.summary, markdown)
        write(root / f"usr/share/man/man{page.section}/{page.name}.{page.section}", text)


def _click_commands(root: Path) -> dict[str, click.Command]:
    """A module of cli that is a command's entry point calls it `command`."""
    files = sorted((root / SHIPPED / "gpu_accounting_runtime/commands").iterdir())
    modules = {file.name: file.read_text().partition(":")[0] for file in files}
    return {
        name: importlib.import_module(module).command for name, module in modules.items() if ".cli." in module
    }


def _command(context: click.Context) -> Iterator[Page]:
    command = context.command
    options = filter(None, (parameter.get_help_record(context) for parameter in command.get_params(context)))
    parts = [
        "## Synopsis",
        f"`{context.command_path}` {' '.join(command.collect_usage_pieces(context))}",
        "## Description",
        _prose(command.help),
        "## Options",
        _table(dict(options)),
    ]
    if isinstance(command, click.Group):
        listed = {
            name: child
            for name in command.list_commands(context)
            if (child := command.get_command(context, name))
        }
        parts += ["## Commands", _table({name: _summary(child) for name, child in listed.items()})]
        for name, child in listed.items():
            yield from _command(click.Context(child, context, name, **child.context_settings))
    if command.epilog:
        parts += ["## Notes", _prose(command.epilog)]
    yield Page(context.command_path.replace(" ", "-"), 1, _summary(command).rstrip("."), "\n\n".join(parts))


def _summary(command: click.Command) -> str:
    return command.get_short_help_str(limit=200)


def _prose(text: str | None) -> str:
    """To click, a backspace keeps a paragraph's lines as they are, and a form feed ends the help."""
    text = inspect.cleandoc(text or "").partition("\f")[0]
    return re.sub(r"\x08\n((?:.+\n?)+)", lambda match: f"```\n{match[1].rstrip()}\n```\n", text)


def _table(rows: dict[str, str]) -> str:
    lines = (f"`{term}`\0{' '.join(meaning.split())}".replace("|", r"\|") for term, meaning in rows.items())
    return "| | |\n|---|---|\n" + "\n".join(f"| {line} |".replace("\0", " | ") for line in lines)


def _configuration(markdown: str) -> Iterator[Page]:
    for name, text in re.findall(r"(?ms)^## (\S+\.conf)\n(.*?)(?=^## |\Z)", markdown):
        reader = "gpu-report" if name.startswith("gpu-report") else "gpu-accounting and its Slurm hooks"
        yield Page(name, 5, f"Settings of {reader}", f"## Description\n{text}")
