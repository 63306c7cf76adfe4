"""One moment in every format, and a series of them on a terminal or in a pipe."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpu_accounting.report.render import csv_text, output, terminal
from gpu_accounting.report.render.blocks import Block, Cells
from gpu_accounting.report.render.csv_text import CsvStyle


class Frame(NamedTuple):
    blocks: Sequence[Block]
    content: dict[str, Any]  # for JSON
    keys: Sequence[str]  # for CSV
    rows: Sequence[Cells]
    remarks: Sequence[str] = ()  # for standard error, where the format has no room for sentences


def _render(frame: Frame, form: str, style: terminal.Style, csv_style: CsvStyle) -> str:
    if form == "json":
        return json.dumps(frame.content, indent=2)
    if form == "csv":
        return "".join(csv_text.pieces(frame.keys, frame.rows, csv_style))
    if not csv_style.with_head:
        return "".join(terminal.rows_alone(frame.blocks, style))
    return "".join(output.page(frame.blocks, frame.remarks, form, style))


class Screen(NamedTuple):
    form: str
    style: terminal.Style
    csv_style: CsvStyle
    once: bool = True
    redraws: bool = False

    def show(self, frames: Iterable[Frame]) -> bool:
        """Print the frames, and return whether any had rows. The terminal's modes are never changed."""
        said: set[str] = set()
        shown = False
        for number, frame in enumerate(frames):
            if self.once:
                page = _render(frame, self.form, self.style, self.csv_style) + "\n"
            elif self.redraws and frame.blocks:
                clear = "" if shown else "\x1b[2J"
                page = clear + _over_the_last(_render(frame, self.form, self.style, self.csv_style))
            else:
                page = self._appended(frame, first=not number)
            print(page, end="", flush=True)
            if self.form in output.FOR_PROGRAMS:
                for remark in (remark for remark in frame.remarks if remark not in said):
                    print(terminal.paragraph(remark), file=sys.stderr)
                said = set(frame.remarks)
            shown = shown or bool(frame.rows)
            if self.once:
                break
        return shown

    def _appended(self, frame: Frame, first: bool) -> str:
        if self.form == "json":
            return json.dumps(frame.content) + "\n"
        page = _render(frame, self.form, self.style, self.csv_style) + "\n"
        if first or not self.csv_style.with_head:
            return page
        return page.partition("\n")[2] if self.form == "csv" else f"\n{page}"


def _over_the_last(page: str) -> str:
    """Draw over the last frame. Lines are cut at the window's edges, so that it cannot scroll."""
    lines, room = page.split("\n"), max(2, shutil.get_terminal_size().lines - 1)
    if len(lines) > room:
        lines[room - 1 :] = [f"{len(lines) - room + 1} more lines: enlarge the window, or use --once"]
    return "\x1b[H\x1b[?7l" + "".join(f"\x1b[2K{line}\n" for line in lines) + "\x1b[?7h\x1b[J"
