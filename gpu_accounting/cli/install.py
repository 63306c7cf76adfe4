"""gpu-accounting install"""

import click

command = click.Command("install")
