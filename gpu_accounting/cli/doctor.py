"""gpu-accounting doctor"""

import click

command = click.Command("doctor")
