"""A second vendor needs only a driver and a device."""

from gpu_accounting.errors import Code, SourceError
from gpu_accounting.gpu import local
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.slurm.gpu_order import Card
from tests.support.samples import START, identity, process


class OtherDevice:
    is_lost = False

    def __init__(self, index):
        self.outline = identity(index)
        self.card = Card(index, index, "Other", False)

    def slices(self):
        return []

    def snapshot(self, *, enable_accounting=False, last=None):
        if self.card.index == 2:
            raise KeyError("a bug")
        return Snapshot(self.outline, START, (process(pid=self.card.index),))


class OtherDriver:
    name = "OTHER"

    def start(self):
        return 3

    def open(self, index):
        if index == 1:
            raise SourceError("it is gone", code=Code.GPU_LOST)
        return OtherDevice(index)


def test_another_vendors_gpus_are_found_and_read_and_each_failure_costs_one_gpu(monkeypatch):
    monkeypatch.setattr("gpu_accounting.gpu.backend.driver", OtherDriver)
    inventory = local.inventory()
    devices = [local.find(inventory, name) for name in (identity(0).uuid, "1", "2", "3")]
    good, lost, failing, absent = local.snapshots(inventory, devices)
    assert good.processes == (process(pid=0),)
    assert [one.notes for one in (lost, failing, absent)] == [{"nvml_error"}] * 3
    assert [lost.problem, failing.problem, absent.problem] == [
        "it is gone",
        "internal error: KeyError('a bug')",
        "OTHER lists no GPU 3",
    ]
    assert inventory.any_lost
