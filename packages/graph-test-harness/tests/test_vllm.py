"""The lists here came from running upstream's own function."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graph_test_harness.vllm import AscendBudget, capture_sizes, padded_size

DEFAULT = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
TWENTY = "1 8 24 48 72 88 112 128 152 176 192 216 240 256 304 336 384 432 464 512"
SEVENTEEN = "1 8 32 56 80 112 136 160 184 208 232 256 320 368 416 464 512"
FIVE = "1 80 184 320 512"


@pytest.mark.parametrize(
    ("budget", "max_sizes", "sizes"),
    [
        (AscendBudget(28), 62, " ".join(map(str, DEFAULT))),
        (AscendBudget(layers=28, dp=2, tp=1), 20, TWENTY),
        (AscendBudget(27, dp=2), 20, TWENTY),
        (AscendBudget(48, tp=4), 11, "1 24 64 104 144 184 224 272 352 432 512"),
        (AscendBudget(48, tp=4, aiv=True), 17, SEVENTEEN),
        (AscendBudget(28, tp=2, pcp=2, dcp=2), 17, SEVENTEEN),
        (AscendBudget(61, dp=2, tp=8), 5, FIVE),
        (AscendBudget(61, dp=2, tp=8, draft_layers=1), 5, FIVE),
        (AscendBudget(61, dp=2, tp=8, aiv=True, moe=True, expert_parallel=True), 5, FIVE),
        (
            AscendBudget(28, dp=2, full_and_piecewise=True),
            19,
            "1 8 32 48 72 96 120 136 160 184 208 232 248 288 336 384 416 464 512",
        ),
        (AscendBudget(200, dp=2, tp=2), 1, "512"),
        (AscendBudget(400, dp=2, tp=2), 0, "512"),
    ],
)
def test_budgets_match_upstream(budget, max_sizes, sizes):
    assert budget.max_sizes == max_sizes
    assert budget.select(capture_sizes()) == list(map(int, sizes.split()))


def test_the_older_list_of_67_sizes_matches_upstream():
    sizes = "1 8 40 64 96 120 152 176 208 232 264 288 320 344 376 400 432 456 488 512"
    chosen = AscendBudget(28, dp=2).select([1, 2, 4, *range(8, 513, 8)])
    assert chosen == list(map(int, sizes.split()))


def test_the_counts_of_upstreams_two_rank_test():
    budget = AscendBudget(28, dp=2)
    sizes = len(budget.select(capture_sizes()))
    assert sizes * budget.graphs_per_size * budget.dp == 1160
    assert [budget.graphs_per_size * steps * budget.dp for steps in (32, 64)] == [1856, 3712]
    assert (1 + 2 * sizes + 32 - 5) * budget.dp == 136


def test_terms_that_no_upstream_example_isolates():
    assert AscendBudget(61, draft_layers=1).graphs_per_size == 62 + 2
    # 1800 streams / 29 graphs / (1 + one group + the shared expert) = 20.7
    assert (
        AscendBudget(28, tp=2, aiv=True, moe=True, shared_expert_multistream=True).max_sizes == 20
    )
    # (1800 - 21 candidates - 40) / 29 / 3 = 19.99, where 20 candidates would leave 20.0
    full = AscendBudget(28, dp=2, full_and_piecewise=True)
    assert [len(full.select(range(1, count + 1))) for count in (20, 21)] == [20, 19]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, DEFAULT),
        ({"max_num_seqs": 1}, [1, 2]),
        ({"max_num_seqs": 10}, [1, 2, 4, 8, 16]),
        ({"max_num_seqs": 4, "speculative_tokens": 2}, [1, 2, 4, 8, 16, 24]),
        ({"max_num_batched_tokens": 20}, [1, 2, 4, 8, 16]),
        ({"max_size": 544}, [*DEFAULT, 528, 544]),
        ({"max_num_seqs": 8, "sequence_parallel": 4}, [4, 8, 16]),
        ({"sizes": [600, 3, 3, 7000, 1], "max_num_batched_tokens": 2048}, [1, 3, 600]),
    ],
)
def test_capture_sizes(options, sizes):
    assert capture_sizes(**options) == sizes


def test_a_batch_pads_up_or_runs_eagerly():
    assert [padded_size(batch, [8, 1, 4]) for batch in (1, 2, 4, 8, 9)] == [1, 4, 4, 8, None]


@given(st.integers(1, 500), st.integers(1, 4), st.booleans(), st.sets(st.integers(1, 999)))
def test_a_selection_is_a_subset_that_keeps_the_largest(layers, dp, aiv, sizes):
    budget = AscendBudget(layers, dp, aiv=aiv)
    chosen = budget.select(sizes)
    assert chosen == sorted(sizes & set(chosen))
    assert chosen[-1:] == sorted(sizes)[-1:]
    assert len(chosen) == min(len(sizes), max(budget.max_sizes, 1))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: AscendBudget(0), "layers"),
        (lambda: AscendBudget(28, dp=2.0), "dp"),
        (lambda: capture_sizes(sizes=[4, -1]), "size"),
        (lambda: capture_sizes(speculative_tokens=-1), "speculative_tokens"),
        (lambda: padded_size(0, [1]), "batch"),
    ],
)
def test_a_bad_number_is_named(call, name):
    with pytest.raises(ValueError, match=f"^{name} must be a whole number"):
        call()
