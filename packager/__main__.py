"""Make system packages from a wheel of gpu-accounting, and print their paths."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from pathlib import Path

from . import formats, tree
from .tools import BuildError

FORMATS = {"deb": formats.deb, "rpm": formats.rpm}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m packager", description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--wheel", type=Path, required=True, help="from `make wheel`")
    parser.add_argument("--outdir", type=Path, default=Path("dist"), help="default: %(default)s")
    parser.add_argument("--release", default="1", help="raise it to rebuild a version (default: %(default)s)")
    parser.add_argument("--maintainer", default="unspecified", help="who answers for this build")
    options = parser.parse_args()
    if not re.fullmatch(r"[0-9][0-9A-Za-z.+~]*", options.release):
        parser.error(f"--release {options.release!r} is not valid; write one like 2 or 2.site")
    if not (options.maintainer.strip() and options.maintainer.isprintable()):
        parser.error("--maintainer must be one line, such as a name and an address")
    try:
        options.outdir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            staged = tree.stage(options.wheel, Path(scratch, "root"), tree.PROJECT / "build/bundled")
            for name in options.formats:
                print(FORMATS[name](staged, options.release, options.maintainer, options.outdir))
    except (BuildError, OSError) as error:
        print(f"packager: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
