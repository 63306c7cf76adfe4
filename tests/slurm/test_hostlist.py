import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_accounting.slurm.hostlist import contains, expand, fold

LISTS = [
    ("", []),
    ("a,b c,,a", ["a", "b", "c", "a"]),
    ("n[8-10]", ["n8", "n9", "n10"]),
    ("n[08-10,003]", ["n08", "n09", "n10", "n003"]),
    ("login,n[3,1]", ["login", "n3", "n1"]),
    ("r[1-2]n[1-2]-ib", ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib"]),
    ("n1[9-10]0", ["n190", "n1100"]),
    ("/dev/nvidia[2-3]", ["/dev/nvidia2", "/dev/nvidia3"]),
]


@pytest.mark.parametrize(("text", "names"), LISTS)
def test_a_list_has_its_names_in_the_order_written(text, names):
    assert expand(text) == names
    assert all(contains(text, name) for name in names)


@pytest.mark.parametrize("name", ["n8", "n008", "n11", "n", "n08x", "N08", "xn08", ""])
def test_a_near_miss_is_not_contained(name):
    assert not contains("n[08-10]", name)


@pytest.mark.parametrize("text", ["n[1", "n1]", "n[]", "n[3-1]", "n[a-b]", "n[1,,2]", "n[[1]]", "n[-1]"])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(ValueError, match="host list"):
        expand(text)
    with pytest.raises(ValueError, match="host list"):
        contains(text, "n1")


@pytest.mark.parametrize("text", ["n[0-99999999999]", "[0-999][0-999][0-999]"])
def test_an_absurd_list_is_refused_before_it_is_built(text):
    with pytest.raises(ValueError, match="more than"):
        expand(text)


def test_a_list_is_searched_without_being_built():
    assert contains("n[0-99999999999]", "n12345678901")


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ([], ""),
        (["n1", "n1"], "n1"),
        (["n10", "n9", "n12", "login"], "login,n[9-10,12]"),
        (["n09", "n10"], "n[09-10]"),
        (["n1", "n02"], "n[1,02]"),
        (["r1n1", "r1n2", "r2n1"], "r1n[1-2],r2n1"),
    ],
)
def test_names_fold_into_ranges(names, text):
    assert fold(names) == text


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sets(st.text("n-0129", min_size=1, max_size=4), max_size=30))
def test_folding_loses_and_invents_nothing(names):
    text = fold(names)
    assert sorted(expand(text)) == sorted(names)
    assert all(contains(text, name) for name in names)
