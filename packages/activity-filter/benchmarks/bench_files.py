"""`cut` beside json.load + dump, and `stats` beside HTA, each as a whole process."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from big_trace import SOURCE

import targets

PLAIN_CUT = """
import json, sys
source, output, keep = sys.argv[1:]
with open(source) as file:
    trace = json.load(file)
if keep == "-python_function":
    events = [e for e in trace["traceEvents"] if e.get("cat") != "python_function"]
else:
    wanted = {None, "Trace", *keep.split(",")}
    events = [e for e in trace["traceEvents"] if e.get("cat") in wanted]
with open(output, "w") as file:
    json.dump({**trace, "traceEvents": events}, file)
"""
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
print(analysis.get_temporal_breakdown(visualize=False).iloc[0].to_json())
"""
BYTECODE = tempfile.TemporaryDirectory()
SELECTIONS = {
    "device work": "kernel,gpu_memcpy,gpu_memset,user_annotation,gpu_user_annotation",
    "no stacks": "-python_function",
}


def measure(*words, **variables):
    """CPU seconds, peak MiB and output. This process stays small, since a child starts as it."""
    with tempfile.TemporaryFile() as out:
        words = [sys.executable, *map(str, words)]
        child = subprocess.Popen(words, stdout=out, env={**os.environ, **variables})
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, words)
        out.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read()


def ours(*words):
    """With cached bytecode, which pip gives an installed package and not an editable one."""
    cache = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": BYTECODE.name}
    return measure("-m", "activity_filter", *words, **cache)


def bench_cut(source, out):
    seconds = {}
    for label, keep in SELECTIONS.items():
        own, peer = [], []
        for _ in range(2):
            own.append(ours("cut", source, "-o", out, "--keep", keep))
            peer.append(measure("-c", PLAIN_CUT, source, out, keep))
        (own_s, own_mib, _), (peer_s, peer_mib, _) = min(own), min(peer)
        targets.report(
            f"cut --keep on 200 MB, {label}",
            measured=f"{peer_s / own_s:.1f}x faster ({own_s:.2f} s against {peer_s:.1f} s),"
            f" {own_mib:.0f} MiB against {peer_mib:.0f}",
            target="6x faster than json.load + dump, under 100 MiB",
            met=peer_s >= 6 * own_s and own_mib < 100,
        )
        seconds[label] = own_s
    return seconds


def bench_large_cut(source, out, small_seconds):
    for label, keep in SELECTIONS.items():
        seconds, mib, _ = ours("cut", source, "-o", out, "--keep", keep)
        ratio = seconds / small_seconds[label]
        targets.report(
            f"cut --keep on 2 GB, {label}",
            measured=f"{seconds:.1f} s, which is {ratio:.1f}x for 10x the size, {mib:.0f} MiB",
            target="linear time (at most 12x), under 300 MiB",
            met=ratio <= 12 and mib < 300,
        )


def bench_stats(source, out):
    if importlib.util.find_spec("hta") is None:
        return targets.not_run("stats on 200 MB", reason="HolisticTraceAnalysis is not installed")
    own_s, own_mib, _ = min(ours("stats", source) for _ in range(2))
    # By default HTA rounds each start up and each end down to a microsecond.
    peer_s, peer_mib, text = measure("-c", HTA, source.parent, HTA_DISABLE_NS_ROUNDING="1")
    targets.report(
        "stats on 200 MB",
        measured=f"{peer_s / own_s:.1f}x faster ({own_s:.2f} s against {peer_s:.1f} s),"
        f" {own_mib:.0f} MiB against {peer_mib:.0f}",
        target="15x faster than HTA's load and temporal breakdown",
        met=peer_s >= 15 * own_s,
    )
    # HTA leaves out kernels that no step launched, as a cut to every step does.
    ours("cut", source, "-o", out, "--steps", "0-999")
    own = json.loads(ours("stats", out, "--json")[2])["traces"][0]["total"]
    peer = json.loads(text.splitlines()[-1])
    pairs = [
        (own["span_us"], peer["kernel_time(us)"]),
        (own["idle_us"], peer["idle_time(us)"]),
        (own["compute_us"], peer["compute_time(us)"]),
        (own["busy_us"] - own["compute_us"], peer["non_compute_time(us)"]),
    ]
    error = max(abs(mine / theirs - 1) for mine, theirs in pairs)
    targets.report(
        "stats against HTA: span, idle, compute and other busy time",
        measured=f"at most {error:.3%} apart",
        target="within 1%",
        met=error <= 0.01,
    )


def main():
    if not SOURCE.exists():
        return targets.not_run("cut and stats", reason=f"{SOURCE} is absent")
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in", "trace.json"), Path(folder, "out.json")
        source.parent.mkdir()
        generator = Path(__file__).with_name("big_trace.py")
        measure(generator, source, 12)
        ours("--help")
        seconds = bench_cut(source, out)
        bench_stats(source, out)
        measure(generator, source, 120)
        bench_large_cut(source, out, seconds)


if __name__ == "__main__":
    main()
