import dataclasses
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_cost import Cluster, Measurement, calibrate, read_timings, validate

SIZES = [1 << power for power in range(10, 33, 2)]
GIB = 2**30


def ring_us(nodes, per_node, nbytes, laps=1):
    """The textbook ring: 200 GB/s links, and a 12 GB/s NIC for each GPU."""
    ranks = nodes * per_node
    bytes_per_us = 200e3 if nodes == 1 else 12e3 * per_node
    return 8 + laps * (ranks - 1) * ((1 if nodes == 1 else 4) + nbytes / ranks / bytes_per_us)


def sweep(*shapes, sizes=SIZES):
    return [
        Measurement("all_gather", *shape, size, ring_us(*shape, size))
        for shape, size in itertools.product(shapes, sizes)
    ]


def test_measurements_are_followed_and_joined_by_straight_lines():
    cluster = calibrate(sweep((1, 8))).cluster
    for size, basis in [(2**20, "measured"), (3 * 2**20, "interpolated")]:
        price = cluster.price("all_gather", size, ranks=range(8))
        assert (price.time_us, price.basis) == (pytest.approx(ring_us(1, 8, size), 1e-4), basis)


@pytest.mark.parametrize(
    ("op", "nodes", "per_node"),
    [("all_gather", 3, 8), ("all_gather", 64, 8), ("reduce_scatter", 16, 2), ("all_reduce", 8, 1)],
)
def test_the_model_carries_to_other_shapes_and_collectives(op, nodes, per_node):
    cluster = calibrate(sweep((1, 2), (1, 8), (2, 1), (2, 8), (4, 8))).cluster
    ranks = [node * 8 + i for node in range(nodes) for i in range(per_node)]
    price = cluster.price(op, 4 * GIB, ranks=ranks)
    truth = ring_us(nodes, per_node, 4 * GIB, laps=2 if op == "all_reduce" else 1)
    assert price.time_us == pytest.approx(truth, rel=0.15)
    assert price.low_us < truth < price.high_us


@pytest.mark.parametrize("sizes", [SIZES[:4], SIZES[-3:], [2**22]], ids=["small", "large", "one"])
def test_the_edge_of_the_data_is_no_cliff_and_the_band_holds_beyond_it(sizes):
    cluster = calibrate(sweep((2, 8), sizes=sizes)).cluster
    for edge, factor in [(sizes[0], 0.95), (sizes[-1], 1.05)]:
        at, past = (cluster.price("all_gather", n, ranks=range(16)) for n in (edge, edge * factor))
        assert past.basis == "extrapolated"
        assert past.time_us == pytest.approx(at.time_us, rel=0.06)
    for size in (1, 64 * GIB):
        price = cluster.price("all_gather", size, ranks=range(16))
        assert price.low_us < ring_us(2, 8, size) < price.high_us


def test_slow_latency_alone_does_not_promise_a_fast_wire():
    gloo = [Measurement("all_reduce", 1, 4, size, 900 + size / 1e3) for size in SIZES[:3]]
    price = calibrate(gloo).cluster.price("all_reduce", GIB, ranks=range(4))
    assert price.low_us < GIB / 1e3 < price.high_us


@pytest.mark.parametrize("index", [0, 3])
def test_a_hiccup_is_reported_and_does_not_bend_the_curve(index):
    items = sweep((1, 8))
    items[index] = dataclasses.replace(items[index], time_us=5000, origin="run.log:9")
    result = calibrate(items)
    assert [outlier.measurement.origin for outlier in result.outliers] == ["run.log:9"]
    price = result.cluster.price("all_gather", SIZES[index], ranks=range(8))
    assert price.time_us == pytest.approx(ring_us(1, 8, SIZES[index]), rel=0.01)


def test_one_bad_node_among_repeats_is_outvoted():
    bad = [dataclasses.replace(m, time_us=3 * m.time_us) for m in sweep((1, 8))]
    result = calibrate(sweep((1, 8), (1, 8)) + bad)
    assert {outlier.measurement for outlier in result.outliers} == set(bad)
    price = result.cluster.price("all_gather", GIB, ranks=range(8))
    assert price.time_us == pytest.approx(ring_us(1, 8, GIB), rel=1e-4)


def test_upper_bounds_give_way_to_whole_timings_and_what_was_assumed_is_said():
    waiting = Measurement("all_gather", 1, 8, 5000, 9999, upper_bound=True)
    result = calibrate([*sweep((1, 8)), waiting])
    assert not result.upper_bound
    assert result.cluster.price("all_gather", 5000, ranks=range(8)).time_us < 16
    assert "set aside 1 upper bound" in str(result)
    assert "took a node to hold 8" in str(result)


def test_what_is_scaled_by_an_upper_bound_is_an_upper_bound():
    base = Cluster.preset("h100")
    waiting = Measurement("all_reduce", 1, 8, GIB, 4 * 4003, upper_bound=True)
    ours, theirs = (
        c.price("all_gather", GIB, ranks=range(4))
        for c in (calibrate([waiting], base=base).cluster, base)
    )
    assert ours.low_us < theirs.time_us < ours.time_us


def test_an_unmeasured_fabric_has_no_price():
    result = calibrate(sweep((1, 8), sizes=SIZES[:3]))
    assert result.cluster.device is None
    with pytest.raises(ValueError, match=r"nothing was measured between nodes.*--base"):
        result.cluster.price("all_gather", GIB, ranks=range(16))
    gaps = "\n".join(result.not_covered)
    assert all(text in gaps for text in ["all_reduce,", "sizes over 16.00 KiB", "between nodes"])


def test_a_base_fills_the_gaps_and_is_scaled_where_it_was_compared():
    base = Cluster.preset("h100")
    slower = [
        Measurement(
            "all_gather", 10, 8, n, 4 * base.price("all_gather", n, ranks=range(80)).time_us
        )
        for n in SIZES
    ]
    result = calibrate(slower, base=base)
    assert result.cluster.device == base.device
    assert "4.00 times as long" in result.not_covered[0]
    for ranks, factor in [(range(8), 1), (range(80), 4), (range(0, 80, 8), 4)]:
        ours, theirs = (c.price("all_reduce", GIB, ranks=ranks) for c in (result.cluster, base))
        assert ours.time_us == pytest.approx(factor * theirs.time_us, rel=0.01)
        assert ours.basis == "extrapolated"


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([], {}, "no measurement"),
        (sweep((1, 8)), {"gpus_per_node": 4}, "8 ranks a node do not fit"),
        (sweep((1, 8)), {"gpus_per_node": 0}, "--gpus-per-node"),
        (sweep((1, 8)), {"gpus_per_domain": 12}, "no multiple"),
    ],
)
def test_impossible_layouts_are_refused(items, options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(items, **options)


@settings(max_examples=40)
@given(
    st.lists(
        st.builds(
            Measurement,
            st.sampled_from(["all_reduce", "all_to_all", "broadcast"]),
            st.sampled_from([1, 2, 500]),
            st.sampled_from([2, 8]),
            st.integers(0, 45).map(lambda power: 2**power),
            st.floats(-3, 12).map(lambda power: 10**power),
            upper_bound=st.booleans(),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([None, Cluster.preset("a100")]),
)
def test_any_measurements_give_a_file_whose_prices_rise(tmp_path_factory, items, base):
    cluster = calibrate(items, gpus_per_node=8, base=base).cluster
    cluster.save(path := tmp_path_factory.getbasetemp() / "any.json")
    assert Cluster.load(path) == cluster
    for op in (items[0].op, "all_gather"):
        prices = [cluster.price(op, 3**k, ranks=range(8 * items[0].nodes)) for k in range(39)]
        assert all(0 < p.low_us <= p.time_us <= p.high_us < math.inf for p in prices)
        assert all(a.time_us <= b.time_us for a, b in itertools.pairwise(prices))


def test_validation_figures_match_a_hand_calculation():
    cluster = calibrate([Measurement("reduce", 1, 2, 1024, 100)]).cluster
    items = [Measurement("reduce", 1, 2, 1024, time_us) for time_us in (100, 101, 125, 50, 200)]
    result = validate(cluster, [*items, Measurement("reduce", 2, 2, 1024, 5)])
    # The errors are 0, 1, 20, 50 and 100%, and the 90th percentile is 0.6 of the way to the last.
    assert (result.points, result.unpriced, result.band_coverage) == (5, 1, 0.4)
    assert result.median_error_percent == pytest.approx(20)
    assert result.p90_error_percent == pytest.approx(80)


def test_lost_bandwidth_is_slow_though_most_sizes_are_fine():
    items = sweep((1, 8), sizes=[1 << power for power in range(3, 33)])
    cluster = calibrate(items).cluster
    sick = [dataclasses.replace(m, time_us=m.time_us * (1 + (m.nbytes >= GIB))) for m in items]
    assert not validate(cluster, items).slow
    assert validate(cluster, sick).slow
    assert not validate(cluster, [dataclasses.replace(m, upper_bound=True) for m in sick]).slow


def test_eight_real_nodes_predict_five_hundred(shared_data):
    items = read_timings(shared_data / "collectives" / "timings.csv", system="polaris-nccl2.21")
    cluster = calibrate(m for m in items if m.nodes <= 8).cluster
    result = validate(cluster, (m for m in items if m.nodes > 8))
    assert result.median_error_percent < 25
    assert result.band_coverage > 0.8


def test_a_preset_carries_to_a_gpu_that_it_never_saw(shared_data):
    items = read_timings(shared_data / "collectives" / "timings.csv", system="b300_sxm-nccl2.29.2")
    result = validate(Cluster.preset("b200"), items)
    assert result.median_error_percent < 5
    assert result.band_coverage > 0.8


def test_the_shipped_presets_are_what_the_tool_fits(shared_data):
    from fit_presets import fit_presets

    for name, fresh in fit_presets(shared_data / "collectives" / "timings.csv").items():
        shipped = Cluster.preset(name)
        assert (fresh.sources, fresh.device) == (shipped.sources, shipped.device)
        for op, count in itertools.product(["all_reduce", "all_to_all"], [8, 256]):
            prices = [c.price(op, 2**24, ranks=range(count))[:3] for c in (fresh, shipped)]
            assert prices[0] == pytest.approx(prices[1], rel=0.02)


def test_a_presets_name_or_a_file_stands_for_a_cluster(tmp_path):
    h100, items = Cluster.preset("h100"), sweep((1, 8))
    h100.save(tmp_path / "ours.json")
    assert calibrate(items, base="h100").cluster.device == h100.device
    for cluster in ("h100", tmp_path / "ours.json", str(tmp_path / "ours.json")):
        assert validate(cluster, items) == validate(h100, items)


def test_files_in_place_of_measurements_point_to_read_timings():
    with pytest.raises(TypeError, match=r"'run\.log'; read files with read_timings"):
        calibrate("run.log")
    with pytest.raises(TypeError, match=r"'run\.log'; read files with read_timings"):
        validate("h100", ["run.log"])
