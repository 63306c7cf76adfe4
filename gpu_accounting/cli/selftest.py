"""gpu-accounting selftest"""

import click

command = click.Command("selftest")
