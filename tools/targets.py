"""How every benchmark reports: one line a target, met or missed."""

from pathlib import Path

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def report(work: str, *, measured: str, target: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {work}: {measured} (target: {target})", flush=True)


def not_run(work: str, *, reason: str) -> None:
    print(f"not run  {work}: {reason}", flush=True)
