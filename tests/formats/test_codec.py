"""Stored bytes follow from the codecs alone, and a merge keeps what it does not know."""

import json
from typing import NamedTuple

import pytest

from gpu_accounting.formats import admin_comment, jobstats
from gpu_accounting.formats.codec import INTEGER, JsonArray, JsonObject, optional, required
from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from tests.support.samples import END, gpu, process, record, run
from tests.support.watching import Bench, Load

PAIR = run(nodes="n[1-2]", gpus=2)


class Reordered(NamedTuple):
    second: int
    renamed: int


def test_a_field_can_be_renamed_and_moved_without_changing_a_stored_byte():
    as_object = JsonObject(
        Reordered, required("first", INTEGER, field="renamed"), optional("second", INTEGER)
    )
    as_array = JsonArray(Reordered, "renamed second")
    value = Reordered(second=2, renamed=1)
    assert (
        json.dumps([as_object.write(value), as_array.write(value)]) == '[{"first": 1, "second": 2}, [1, 2]]'
    )
    assert as_object.read({"first": 1, "second": 2}) == as_array.read([1, 2]) == value


def test_a_codec_that_was_not_told_of_a_rename_fails_at_once():
    with pytest.raises(TypeError, match=r"\['first', 'renamed'\]"):
        JsonObject(Reordered, required("first", INTEGER), required("second", INTEGER))
    with pytest.raises(TypeError, match="renamed"):
        JsonArray(Reordered, "first second")


def from_a_later_release(style):
    """A comment with a watched GPU on n1, and a key that we do not know at each level."""
    first = measure_node(Bench(Load(1, 999), interval=100).watch(900).record(1000), PAIR)
    comment = merged("", PAIR, [first], style)
    ours = admin_comment.find_object(comment)
    for level, holder in levels(ours).items():
        holder["later"] = {level: [1, 2]}
    if style == "jobstats":
        return jobstats.pack({**jobstats.find(comment).content, "gpu_accounting": ours})
    return json.dumps({"gpu_accounting": ours})


def levels(ours):
    node = ours["nodes"][0]
    [one] = node["gpus"]
    return {"top": ours, "reported": ours["reported"], "node": node, "gpu": one, "activity": one["activity"]}


@pytest.mark.parametrize("style", ["json", "jobstats"])
def test_a_merge_keeps_unknown_keys_at_every_level(style):
    second = measure_node(record(gpu(process(40), node="n2"), node="n2"), PAIR)
    ours = admin_comment.find_object(merged(from_a_later_release(style), PAIR, [second], style))
    assert ours["busy_seconds"] == 799.2 + 400
    for level, holder in levels(ours).items():
        assert holder["later"] == {level: [1, 2]}
    assert "later" not in json.dumps(ours["nodes"][1])


def test_a_nodes_unknown_keys_go_with_its_record_when_a_better_one_replaces_it():
    earlier = measure_node(record(epilog_at=END - 5), PAIR)
    ours = admin_comment.find_object(merged(from_a_later_release("json"), PAIR, [earlier], "json"))
    assert ours["later"] == {"top": [1, 2]}
    assert "later" not in json.dumps(ours["nodes"])
