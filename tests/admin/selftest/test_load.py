"""The selftest's kernel: NVIDIA's assembler must take it, and it must end whatever happens."""

import itertools
import re
import subprocess
from importlib.metadata import distribution

import pytest

from gpu_accounting.admin.selftest.load import PTX


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [50, 70, 80, 90, 120])
def test_ptxas_assembles_it(tmp_path, architecture):
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    (tmp_path / "spin.ptx").write_text(PTX)
    command = [ptxas, f"--gpu-name=sm_{architecture}", "--verbose", "--warning-as-error", "spin.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"entry function 'spin' for 'sm_{architecture}'" in done.stdout + done.stderr


OPERATIONS = {
    "ld.param.u64": lambda a: a,
    "mov.u64": lambda a: a,
    "cvta.to.global.u64": lambda a: a,
    "min.u64": min,
    "sub.u64": lambda a, b: (a - b) % 2**64,
    "setp.lt.u64": lambda a, b: a < b,
    "setp.ne.and.u64": lambda a, b, c: a != b and c,
}


def interpret(ptx, length, clock):
    """What the kernel stores, given the readings of the GPU's clock."""
    body = ptx[ptx.index("{") + 1 : ptx.index("}")].replace(":", ":;")
    program = [re.split(r"[ ,]+", line.strip()) for line in body.split(";") if line.strip()]
    values, stored, place = {"[length]": length, "[span]": 0}, {}, 0

    def value(word):
        return next(clock) if word == "%globaltimer" else int(word) if word.isdigit() else values[word]

    while (line := program[place]) != ["ret"]:
        name, *operands = line
        place += 1
        if name.startswith("@"):
            place = program.index([f"{operands[1]}:"]) if values[name[1:]] else place
        elif name == "st.global.u64":
            stored[operands[0]] = value(operands[1])
        elif name != ".reg" and not name.endswith(":"):
            values[operands[0]] = OPERATIONS[name](*map(value, operands[1:]))
    return stored["[%span]"], stored["[%span+8]"]


@pytest.mark.parametrize(("length", "lasts"), [(5_000_000, 5_000_000), (2**64 - 1, 100_000_000)])
def test_it_spins_as_asked_for_at_most_a_tenth_of_a_second(length, lasts):
    assert interpret(PTX, length, iter(range(7, 10**9, 1_000_000))) == (7, 7 + lasts)


def test_it_ends_when_the_clock_stands_still_or_goes_back():
    fewer_turns = PTX.replace(str(2**24), "100")
    assert interpret(fewer_turns, 1000, itertools.repeat(7, 101)) == (7, 7)
    assert interpret(PTX, 1000, iter([7, 6])) == (7, 6)
