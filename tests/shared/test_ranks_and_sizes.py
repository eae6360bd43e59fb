import pytest
from _shared.ranks import format_ranks, parse_ranks
from _shared.settings import setting
from _shared.sizes import format_size, parse_size
from hypothesis import given
from hypothesis import strategies as st


def selected(value, world_size=12):
    ranks = parse_ranks(value)
    return [
        r for r in range(world_size) if ranks.selects(r, world_size=world_size, local_rank=r % 4)
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0,3,8-11", [0, 3, 8, 9, 10, 11]),
        (" ALL ", list(range(12))),
        ("none", []),
        ("", [0]),
        (",", [0]),
        ("0,,2,", [0, 2]),
        ("Last, 1 - 2", [1, 2, 11]),
        ("local:0", [0, 4, 8]),
        (3, [3]),
        ([5, 1], [1, 5]),
        ([], []),
    ],
)
def test_rank_lists(value, expected):
    assert selected(value) == expected


@pytest.mark.parametrize("item", ["zz", "-1", "3-1", "1.5", "0 2", "local:", "\u0663"])
def test_a_bad_item_is_named_with_its_variable(item):
    with pytest.raises(ValueError, match="MY_RANKS") as error:
        parse_ranks(f"0,{item}", name="MY_RANKS")
    assert item in str(error.value)


def test_ranks_beyond_the_world_are_listed():
    assert parse_ranks("0,2-5,9").beyond(4) == "4-5,9"


@given(st.sets(st.integers(0, 99), min_size=1))
def test_folded_ranks_parse_back(ranks):
    assert selected(format_ranks(ranks), 100) == sorted(ranks)


@given(st.text("0123456789,-: localstne", max_size=20))
def test_any_text_is_a_rank_list_that_prints_back_or_a_value_error(text):
    try:
        ranks = parse_ranks(text, name="X")
    except ValueError as error:
        assert str(error).startswith("X: ")
    else:
        assert selected(str(ranks)) == selected(ranks)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("80GiB", 80 << 30), ("80 GB", 80 * 10**9), ("1e9", 10**9), ("1.5kib", 1536), (1e21, 10**21)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5GB", "1e999", "12 parsecs"])
def test_a_bad_size_is_named(text):
    with pytest.raises(ValueError, match="--capacity"):
        parse_size(text, name="--capacity")


@given(st.integers(0, 2**60))
def test_printed_sizes_parse_back_within_rounding(size_bytes):
    assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.006)


def test_an_argument_beats_a_variable_and_blank_means_unset(monkeypatch):
    monkeypatch.setenv("FIRST", " ")
    monkeypatch.setenv("SECOND", "2")
    assert setting(0, "ranks", "FIRST", "SECOND") == (0, "ranks")
    assert setting(None, "ranks", "FIRST", "SECOND") == ("2", "SECOND")
    assert setting("", "ranks", "FIRST") == (None, "ranks")
