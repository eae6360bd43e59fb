"""pytest's own features, on ranks."""

import logging
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

IMPORTED_BY = os.getpid() if sys.platform == "linux" else None
EARLY_LOG = logging.getLogger("early")
EARLY_LOG.addHandler(logging.StreamHandler())


@pytest.fixture(scope="module")
def module_pid():
    return os.getpid()


def test_before(module_pid):
    os.environ["LEFT_BY_A_PLAIN_TEST"] = "1"


@pytest.mark.ranks([1, 3])
@pytest.mark.parametrize("scale", [2])
def test_sizes(request, world_size, scale, module_pid):
    total = torch.tensor([scale])
    dist.all_reduce(total)
    assert total == scale * world_size
    assert f"ranks{world_size}" in request.node.name
    assert module_pid == os.getpid() != IMPORTED_BY  # forked, under xdist too
    assert "LEFT_BY_A_PLAIN_TEST" not in os.environ
    assert "LEFT_BY_A_RANK" not in os.environ
    os.environ["LEFT_BY_A_RANK"] = "1"


@pytest.mark.ranks(2)
def test_output(rank, record_property, tmp_path):
    print("stdout of", rank)
    os.write(2, b"descriptor 2 of %d\n" % rank)
    EARLY_LOG.warning("log of %d", rank)
    warnings.warn("a warning from the ranks", FutureWarning, stacklevel=1)
    record_property("same", "everywhere")
    record_property("rank", rank)
    (tmp_path / str(rank)).touch()
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == 2
    if rank == 1:
        print("only rank 1 runs this line", file=sys.stderr)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error")
def test_warning_as_error():
    warnings.warn("fatal", stacklevel=1)


@pytest.mark.ranks(2)
def test_skip_inside():
    pytest.skip("all agree")


@pytest.mark.skip(reason="by mark")
@pytest.mark.ranks(2)
def test_skip_mark():
    raise AssertionError


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="known")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("peer", ["passes", "waits"])
def test_xfail_on_one(rank, peer):
    assert rank == 0
    if peer == "waits":
        dist.barrier()


@pytest.mark.xfail(raises=KeyError)
@pytest.mark.ranks(2)
def test_xfail_other_error(rank):
    assert rank == 0


@pytest.mark.ranks(2)
def test_xfail_inside():
    pytest.xfail("known")


@pytest.mark.xfail(strict=True)
@pytest.mark.ranks(2)
def test_strict_xpass():
    pass


@pytest.mark.xfail
@pytest.mark.ranks(2)
def test_xpass():
    pass


def test_after(module_pid):
    assert module_pid == os.getpid()
    assert not dist.is_initialized()
    assert "RANK" not in os.environ
