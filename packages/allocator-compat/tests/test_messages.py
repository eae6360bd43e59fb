"""Messages in torch's wordings, with made-up figures."""

import io
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocator_compat import explain
from allocator_compat._files.messages import find_messages

GIB = 1 << 30
ADVICE = (
    " If reserved but unallocated memory is large try setting"
    " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)


def modern(request="2.00 GiB", free="1.00 GiB", allocated="70.00 GiB", unused="8.00 GiB", more=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}. GPU 3 has a"
        f" total capacity of 80.00 GiB of which {free} is free. {more}Of the allocated memory"
        f" {allocated} is allocated by PyTorch, and {unused} is reserved by PyTorch but"
        f" unallocated.{ADVICE}"
    )


def old(last):
    return (
        "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 3; 80.00 GiB total"
        f" capacity; 70.00 GiB already allocated; 1024.00 MiB free; {last})"
    )


@pytest.fixture
def explained(tmp_path):
    def explained(text, encoding="utf-8"):
        (tmp_path / "job.log").write_bytes(text.encode(encoding))
        return explain(tmp_path / "job.log")

    return explained


@pytest.mark.parametrize(
    "text",
    [
        old("8.00 GiB cached"),
        old("78.00 GiB reserved in total by PyTorch"),
        modern().replace("capacity", "capacty"),
        modern(),
        modern().replace("CUDA out", "HIP out"),
        modern(more="Including non-PyTorch memory, this process has 79.00 GiB memory in use. "),
        "\x1b[31m" + modern().replace(". ", ".\x1b[0m ") + "\r\n",
        textwrap.fill(modern(), 50),
        modern().replace(" ", "\N{NO-BREAK SPACE}"),
        "\r\n".join(modern()[start : start + 47] for start in range(0, 400, 47)),
    ],
)
def test_every_era_gives_the_same_figures(explained, text):
    (finding,) = explained("step 1\n" + text + "\nexiting").findings
    assert (finding.verdict, finding.device, finding.request_bytes) == ("fragmentation", 3, 2 * GIB)
    assert (finding.live_bytes, finding.stranded_bytes) == (70 * GIB, 8 * GIB)
    assert (finding.headroom_bytes, finding.external_bytes) == (GIB, GIB)
    assert "cannot show which lines" in finding.notes[-1]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (modern(allocated="78.00 GiB", unused="100.00 MiB"), "shortage"),
        (modern("20.00 MiB", "2.00 MiB", "79.00 GiB", "100.00 MiB"), "shortage"),
        (modern(request="200.00 GiB"), "shortage"),
        (modern(allocated="20.00 GiB", unused="0 bytes"), "external"),
        (modern(free="40.00 GiB", allocated="30.00 GiB"), "unknown"),
        (
            modern("2.00 GiB", "40.00 GiB", "19.50 GiB", "0 bytes", "20.00 GiB allowed; "),
            "shortage",
        ),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "shortage"),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU \0", "unknown"),
        ("RuntimeError: CUDA error: out of memory", "unknown"),
        ("RuntimeError: CUDA error: out of memory\nframe #1: 0x7F1EB000", "unknown"),
        (modern(allocated="40.00 GiB").partition(", and")[0], "unknown"),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 5.00 GiB\nRequested               : 1.00 GiB\n"
            "Device limit            : 80.00 GiB\nFree (according to CUDA): 0 bytes\n",
            "unknown",
        ),
        (
            "CUDA out of memory. Allocation was preemptively rejected because it would exceed"
            " per_process_memory_fraction limit. Requested size: 2.00 GiB",
            "unknown",
        ),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 7.50 GiB\nRequested               : 1.00 GiB\n"
            "Device limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes\n",
            "shortage",
        ),
        (
            "MPS backend out of memory (MPS allocated: 4.00 GB, other allocations: 14.00 GB, max"
            " allowed: 18.13 GB). Tried to allocate 512.00 MB on private pool.",
            "external",
        ),
    ],
)
def test_the_verdict_follows_the_figures(explained, text, verdict):
    assert explained(text).verdict == verdict


def test_free_blocks_of_private_pools_are_not_counted_as_live(explained):
    clause = "PyTorch, with 30.00 GiB allocated in private pools (e.g., CUDA Graphs), and"
    (finding,) = explained(modern().replace("PyTorch, and", clause)).findings
    assert (finding.live_bytes, finding.private_free_bytes) == (40 * GIB, 30 * GIB)


def test_other_processes_are_told_from_this_ones_libraries(explained):
    more = "Including non-PyTorch memory, this process has 22.00 GiB memory in use. "
    result = explained(modern(allocated="20.00 GiB", unused="0 bytes", more=more))
    assert "2.00 GiB is this process's" in result.findings[0].notes[0]
    assert "57.00 GiB is other processes'" in result.findings[0].notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_ranks_are_told_apart_and_a_cut_repeat_changes_nothing(explained, encoding):
    lines = ["é", f"[rank5]: {modern()}", f"12: {modern()}", f"[rank5]: {modern()[:70]}"]
    result = explained("\n".join(lines), encoding)
    assert (result.verdict, result.culprits) == ("fragmentation", (5, 12))
    assert [finding.live_bytes for finding in result.findings] == [70 * GIB] * 2


def test_the_rank_may_follow_a_collectors_prefix(explained):
    lines = [f"2026-01-05T10:00:00Z node{n // 8} [rank{n}]: {modern()}" for n in (3, 11)]
    assert explained("\n".join(lines)).culprits == (3, 11)


def test_a_pasted_message_is_read_from_standard_input(cli_json, monkeypatch):
    pasted = io.TextIOWrapper(io.BufferedReader(io.BytesIO(modern().encode())))
    monkeypatch.setattr("sys.stdin", pasted)
    assert cli_json("explain", "-")["verdict"] == "fragmentation"


def test_a_log_without_a_message_is_an_error(explained):
    with pytest.raises(ValueError, match=r"job.log: no out-of-memory message is in it"):
        explained("loss 0.1\nSegmentation fault\n")


@given(st.lists(st.integers(1, 1023), min_size=4, max_size=4), st.integers(25, 200), st.text())
def test_figures_survive_any_wrapping_and_any_noise_before(sizes, width, noise):
    text = modern(*(f"{size}.00 MiB" for size in sizes))
    text = text[text.index("CUDA") :]
    lines = [noise, *(f"[rank1]: {line}" for line in textwrap.wrap(text, width))]
    *_, message = find_messages(lines)
    found = [message.request, message.free, message.allocated, message.reserved - message.allocated]
    assert (message.rank, found) == (1, [size << 20 for size in sizes])
