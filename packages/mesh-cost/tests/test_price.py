import dataclasses
import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_cost import Cluster

PRESETS = {name: Cluster.preset(name) for name in ["a100", "h100", "h200", "b200", "gb200-nvl72"]}
H100, NVL72 = PRESETS["h100"], PRESETS["gb200-nvl72"]
OPS = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "send_recv",
]
MIB, GIB = 2**20, 2**30


@pytest.fixture
def datasheet(tmp_path):
    """A cluster with no measurements: 200 GB/s links, and four 10 GB/s NICs for 8 GPUs."""
    model = {
        "launch_us": 5,
        "link_gb_per_s": 200,
        "link_hop_us": 1,
        "network_gb_per_s": 10,
        "network_hop_us": 10,
        "nics_per_node": 4,
    }
    path = tmp_path / "sheet.json"
    path.write_text(json.dumps({"format": 1, "gpus_per_node": 8, "model": model}))
    return Cluster.load(path)


@pytest.mark.parametrize(
    ("op", "ranks", "seconds"),
    [  # 100 GB, of which a ring moves (n - 1) / n through the NICs in use
        ("all_gather", range(0, 32, 8), 100 * 3 / 4 / 10),
        ("all_gather", [0, 1, 8, 9], 100 * 3 / 4 / 20),
        ("reduce_scatter", range(32), 100 * 31 / 32 / 40),  # eight ranks share four NICs
        ("all_gather", range(9), 100 * 8 / 9 / 10),  # the lone rank has one NIC
        ("all_reduce", range(0, 32, 8), 2 * 100 * 3 / 4 / 10),
        ("broadcast", range(8), 100 / 200),
        ("reduce", [0, 8], 100 / 10),
        ("send_recv", [3, 12], 100 / 10 / 0.85),
        ("all_to_all", range(16), 8 * 100 / 2 / 40 / 0.85),  # half of each buffer leaves the node
    ],
)
def test_large_buffers_take_their_bytes_over_the_narrowest_wire(datasheet, op, ranks, seconds):
    assert datasheet.price(op, 100e9, ranks=ranks).time_us == pytest.approx(seconds * 1e6, rel=0.03)


def test_latency_is_counted_in_hops(datasheet):
    def latency(op, ranks):
        return datasheet.price(op, 0, ranks=ranks).time_us

    assert latency("all_gather", range(8)) == pytest.approx(5 + 7 * 1, rel=0.01)
    assert latency("all_gather", range(0, 8192, 8)) == pytest.approx(5 + 1023 * 10, rel=0.01)
    tree = 5 + 5 + 2 * 10 * 10  # launch, set-up, and ten levels up and down
    assert latency("all_reduce", range(0, 8192, 8)) == pytest.approx(tree, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "op", "nbytes", "ranks", "published_us"),
    [
        ("a100", "all_reduce", 256 * MIB, range(8), 2182),
        ("h100", "all_gather", 16 * MIB, range(2), 56.0),
        ("h100", "all_reduce", GIB, range(80), 6149),
        ("h100", "all_gather", GIB, range(0, 80, 8), 20609),
        ("h200", "all_gather", GIB, range(16), 3105.7),
        ("b200", "reduce_scatter", 256 * MIB, range(8), 396),
        ("gb200-nvl72", "all_reduce", GIB, range(64), 3099),
    ],
)
def test_presets_give_published_timings(preset, op, nbytes, ranks, published_us):
    price = PRESETS[preset].price(op, nbytes, ranks=ranks)
    assert (price.time_us, price.basis) == (pytest.approx(published_us, rel=0.01), "measured")


def test_price_follows_placement_and_not_the_numbers_of_the_ranks():
    def time_us(ranks, cluster=H100):
        return cluster.price("all_gather", GIB, ranks=ranks).time_us

    assert time_us(range(8)) == time_us(range(800, 808)) == time_us([7, 1, 2, 3, 4, 5, 6, 0])
    assert time_us(range(8)) < time_us(range(4, 12)) < time_us(range(0, 64, 8))
    assert time_us(range(0, 64, 8)) > 5 * time_us(range(8))
    assert time_us(range(0, 72, 9), NVL72) == pytest.approx(time_us(range(8), NVL72), rel=0.1)
    assert time_us([0, 72], NVL72) > 5 * time_us([0, 71], NVL72)


def test_basis_says_what_a_price_rests_on_and_the_band_widens_with_it():
    cases = [
        (GIB, range(80), "measured"),
        (1.5 * GIB, range(80), "interpolated"),
        (GIB, range(32), "interpolated"),
        (GIB, range(8192), "extrapolated"),
    ]
    prices = [H100.price("all_gather", nbytes, ranks=ranks) for nbytes, ranks, _ in cases]
    assert [price.basis for price in prices] == [basis for _, _, basis in cases]
    widths = [price.high_us / price.low_us for price in prices]
    assert widths == sorted(widths)
    assert H100.price("all_gather", 1024, ranks=range(80)).basis == "extrapolated"
    assert PRESETS["b200"].price("all_gather", GIB, ranks=range(16)).basis == "extrapolated"


@settings(max_examples=150)
@given(
    st.sampled_from(list(PRESETS)),
    st.sampled_from(OPS),
    st.sets(st.integers(0, 200), min_size=2)
    | st.builds(range, st.integers(0, 8), st.integers(80, 9000), st.sampled_from([1, 2, 8, 64]))
    | st.builds(range, st.integers(2, 80)),
)
def test_price_rises_without_a_cliff_inside_its_band(preset, op, ranks):
    sizes = [0, *(int(1.19**power) for power in range(40, 200))]
    prices = [PRESETS[preset].price(op, size, ranks=list(ranks)) for size in sizes]
    assert all(0 < price.low_us < price.time_us < price.high_us for price in prices)
    for before, after in itertools.pairwise(prices):
        assert before.time_us <= after.time_us < 1.6 * before.time_us


@pytest.mark.parametrize("op", ["all_gather", "all_reduce", "all_to_all"])
@pytest.mark.parametrize("stride", [1, 8])
def test_no_cliff_past_the_last_measured_node_count(op, stride):
    counts = [*range(4, 14), 16, 20, 26, 32, 40, 52, 64]
    times = [H100.price(op, GIB, ranks=range(0, 8 * n, stride)).time_us for n in counts]
    assert all(0.99 < after / before < 1.2 for before, after in itertools.pairwise(times))


@pytest.mark.parametrize("op", OPS)
def test_only_one_rank_is_free(op):
    assert H100.price(op, GIB, ranks=[5])[:3] == (0, 0, 0)
    assert H100.price(op, 0, ranks=[5, 6]).time_us > 1


def test_groups_that_look_alike_are_not_confused():
    cluster, near, far = Cluster.preset("h100"), [0, 1, 2, 3, 4], [0, 99, 2, 3, 4]
    expected = [H100.price("all_reduce", GIB, ranks=tuple(ranks)) for ranks in (near, far)]
    assert expected[0] != expected[1]
    assert cluster.price("all_reduce", GIB, ranks=near) == expected[0]
    near[1] = 99
    assert cluster.price("all_reduce", GIB, ranks=near) == expected[1]
    assert cluster.price("all_reduce", np.int64(GIB), ranks=np.array(far)) == expected[1]
    assert cluster.price("all_reduce", GIB, ranks=iter(far)) == expected[1]


@pytest.mark.parametrize(
    ("op", "nbytes", "ranks", "message"),
    [
        ("gather", 1, [0, 1], "no collective is called 'gather'"),
        ("all_reduce", -1, [0, 1], "nbytes"),
        ("all_reduce", float("nan"), [0, 1], "nbytes"),
        ("all_reduce", "1GiB", [0, 1], "nbytes"),
        ("all_reduce", 1, [], "empty"),
        ("all_reduce", 1, 8, r"such as range\(8\)"),
        ("all_reduce", 1, [0, 1, 1], "rank 1 is in ranks twice"),
        ("all_reduce", 1, [-100, 0], "-100"),
        ("all_reduce", 1, range(10**12), "limit"),
        ("all_reduce", 1, range(10**30), "limit"),
    ],
)
def test_bad_arguments_are_named(op, nbytes, ranks, message):
    with pytest.raises(ValueError, match=message):
        H100.price(op, nbytes, ranks=ranks)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'v100'.*gb200-nvl72"):
        Cluster.preset("v100")


def test_a_pickle_does_not_depend_on_what_was_priced():
    cluster = Cluster.preset("h100")
    before = pickle.dumps(cluster)
    price = cluster.price("all_reduce", MIB, ranks=range(24))
    assert pickle.dumps(cluster) == before
    assert pickle.loads(before) == cluster
    assert pickle.loads(before).price("all_reduce", MIB, ranks=range(24)) == price


def test_a_copy_with_other_nodes_forgets_the_old_groups():
    inside = NVL72.price("all_reduce", GIB, ranks=[0, 40])
    halved = dataclasses.replace(NVL72, gpus_per_domain=36)
    assert halved.price("all_reduce", GIB, ranks=[0, 40]).time_us > 5 * inside.time_us


@pytest.mark.parametrize("cluster", PRESETS.values(), ids=PRESETS)
def test_presets_credit_their_data_and_describe_their_device(cluster):
    assert "aiconfigurator" in cluster.sources[0]
    assert all("(Apache-2.0)" in source or "not measured" in source for source in cluster.sources)
    assert 3e14 < cluster.device.flops_per_s["bfloat16"] < 3e15
    assert 79 * GIB < cluster.device.memory_bytes < 192 * GIB


def test_pricing_imports_neither_torch_nor_numpy():
    program = (
        "import sys; from mesh_cost._cli import main;"
        "main('price h100 all_gather 1GiB --mesh dp=24'.split());"
        "assert not {'torch', 'numpy', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
