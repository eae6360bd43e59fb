"""The model and `estimate` against snapshots from real GPUs."""

from functools import partial

from course_model import CASES, job

import allocator_compat
import targets

FOLDER = targets.SHARED_DATA / "snapshots"
MIB = 1 << 20
NO_HISTORY = ("verl", "flexgen", "sketchkv", "mosaic")


def main():
    if not FOLDER.is_dir():
        targets.not_run("replay and estimate against real GPUs", reason=f"{FOLDER} is absent")
        return
    paths = [p for p in sorted(FOLDER.glob("*.gz")) if not p.name.startswith(NO_HISTORY)]
    results = {path.name.split(".")[0]: allocator_compat.replay(path).devices[0] for path in paths}
    exact = sum(result.exact for result in results.values())
    targets.report(
        "replay of real traces",
        measured=f"{exact} of {len(paths)} exact",
        target="all exact",
        met=exact == len(paths),
    )
    for name, case in [*CASES.items(), ("cs336-infer1024", (1024, False, True))]:
        predicted = allocator_compat.estimate(partial(job, *case)).peak_reserved_bytes
        recorded = results[name].recorded_peak_reserved_bytes
        error = predicted / recorded - 1
        targets.report(
            f"estimate of {name}" + ", keeping the embedding as the recording does" * len(case[2:]),
            measured=f"{predicted // MIB} MiB reserved for {recorded // MIB}, {error:+.1%}",
            target="within 3%",
            met=abs(error) <= 0.03,
        )


if __name__ == "__main__":
    main()
