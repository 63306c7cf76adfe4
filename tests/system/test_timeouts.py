"""Calls and children that hang are left behind."""

import os
import signal
import threading
import time

import pytest

from gpu_accounting.errors import Code, SourceError
from gpu_accounting.system import timeouts
from gpu_accounting.system.timeouts import Caller
from tests.support.host import wait_until


def soon(seconds=30):
    return time.monotonic() + seconds


def test_a_call_that_hangs_costs_only_itself_and_is_not_made_again_until_it_returns():
    release, calls = threading.Event(), []

    def hang():
        calls.append("hang")
        release.wait(60)

    caller = Caller()
    for _ in range(2):
        assert caller.run({"slow": hang, "quick": lambda: 7}, soon(0.5)) == {"quick": 7}
    assert calls == ["hang"]
    release.set()
    wait_until(lambda: not caller.hanging, "the call to return")
    assert caller.run({"slow": hang}, soon()) == {"slow": None}


def test_a_failure_is_the_outcome_of_its_own_call():
    outcomes = Caller().run({"bad": [].pop, "good": lambda: 7}, soon())
    assert isinstance(outcomes["bad"], IndexError)
    assert outcomes["good"] == 7


def test_one_call_raises_its_failure_or_says_that_it_hangs():
    with pytest.raises(IndexError):
        Caller().call("NVML", [].pop, soon())
    release = threading.Event()
    with pytest.raises(SourceError, match="NVML does not answer") as raised:
        Caller().call("NVML", release.wait, soon(0.01))
    release.set()
    assert raised.value.code is Code.TIMEOUT


@pytest.mark.parametrize("own_session", [False, True])
def test_a_child_has_none_of_our_output_and_ends_when_killed(own_session):
    reader, writer = os.pipe()

    def work():
        os.write(writer, os.readlink("/proc/self/fd/1").encode())
        signal.pause()

    pid = timeouts.start_child(work, own_session=own_session)
    assert os.read(reader, 100) == b"/dev/null"
    wait_until(lambda: timeouts.end_child(pid), "the child to end")
    assert not os.path.exists(f"/proc/{pid}")
    os.close(reader)
    os.close(writer)
