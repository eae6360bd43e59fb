"""The earliest cause. Each rule is tried in turn, and blames only what the files prove."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .._format import STALL_S
from .model import Cause, Job, Rank
from .phrases import call_text, ranks_text, wait_text
from .stalls import Stalls
from .stragglers import MIN_STEPS, find_stragglers

Verdict = Literal[
    "exception", "killed", "hang", "mismatch", "straggler", "terminated", "healthy", "unknown"
]

#: If its peers' steps go on for this long after a rank's file ends, only the file has ended.
OUTLIVED_MS = 5000.0


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    #: What happened. With culprits, it goes on from their names.
    text: str
    culprits: tuple[int, ...] = ()


class Judge:
    """Looks at one job."""

    def __init__(self, job: Job) -> None:
        self.job, self.stalls = job, Stalls(job)
        self.stragglers, self.compared = find_stragglers({n: r.steps for n, r in job.ranks.items()})
        self._ranks = list(job.ranks.values())
        causes = {rank.cause for rank in self._ranks}
        causes |= {stray.failure.cause for stray in job.strays if stray.failure}
        self._causes = causes
        self._lost_peers = bool(causes & {Cause.TIMEOUT, Cause.CONNECTION})
        self._hung = [rank for rank in self._ranks if self._is_hung(rank)]
        dumped_waits = job.dumped and bool(self.stalls.waits) and Cause.CONNECTION not in causes
        self._stalled = Cause.TIMEOUT in causes or bool(self._hung) or dumped_waits
        #: Ranks whose files end well before they did, as on a full disk.
        self.cut_short = self._cut_short()
        self._dead = self._find_dead()

    def finding(self) -> Finding:
        rules: list[Callable[[], Finding | None]] = [
            self._raised,
            self._killed,
            self._raised_and_stalled,
            self._mismatched,
            self._hang,
            self._terminated,
            self._unexplained,
            self._slow,
        ]
        return next((found for rule in rules if (found := rule())), None) or self._quiet()

    def _is_hung(self, rank: Rank) -> bool:
        idle_s = self.stalls.positions[rank.rank].idle_s
        ended_itself = rank.finished and rank.signal is None
        return rank.held_gil or (idle_s >= rank.hang_threshold_s and not ended_itself)

    def _cut_short(self) -> set[int]:
        longest = max(self._ranks, key=_last_ordinal, default=None)
        cut = set()
        for rank in self._ranks:
            if longest and self.job.recorded and not (rank.finished or rank.failure):
                # A rank that dies leaves its peers in its present step, or the one after.
                later = [s for s in longest.steps[:-1] if s.ordinal > _last_ordinal(rank) + 2]
                beyond_window = len(later) > 20 and later[0] is longest.steps[0]
                outlived = beyond_window or sum(s.host_ms for s in later) > OUTLIVED_MS
                if outlived and not rank.crash and rank.position.idle_s < STALL_S:
                    cut.add(rank.rank)
        return cut

    def _find_dead(self) -> list[Rank]:
        """Ranks that died without a word, before their peers reacted."""
        signalled = any(rank.signal for rank in self._ranks)
        silent = [r for r in self._ranks if r.silent and r.rank not in self.cut_short]
        if self._stalled:
            # One that lived through the stall is hung. So may be one that could not say so.
            stall_s = (
                max(position.idle_s for position in self.stalls.positions.values()) if silent else 0
            )
            return [
                rank
                for rank in silent
                if not rank.held_gil
                and rank.position.idle_s < min(stall_s, rank.hang_threshold_s) / 3
                and (
                    signalled or (rank.hang_after_s is not None and stall_s > rank.hang_after_s * 2)
                )
            ]
        if not (signalled or self._lost_peers or any(rank.crash for rank in self._ranks)):
            return []
        return [rank for rank in silent if not self.stalls.is_blocked(rank.rank)] or silent

    def _raised(self) -> Finding | None:
        raised = [r for r in self._ranks if r.cause is Cause.OWN and not self._gave_up_waiting(r)]
        if not raised:
            stray = next(
                (s for s in self.job.strays if s.failure and s.failure.cause is Cause.OWN), None
            )
            if stray is None or stray.failure is None or self._crashed():
                return None
            text = f"{stray.where} raised {stray.failure.summary} (the log does not give its global rank)"
            return Finding("exception", text)
        if (gone := self._crashed() or self._dead) and len(raised) > len(gone):
            text = f"{ranks_text(_numbers(gone))} died and {ranks_text(_numbers(raised))} raised"
            return Finding("unknown", f"{text}, and the files do not show which came first")
        first = min((r.failure.step or 0) for r in raised if r.failure)
        raised = [r for r in raised if r.failure and (r.failure.step or 0) == first]
        failure = raised[0].failure
        assert failure is not None
        verb = (
            "raised"
            if len({r.failure.summary for r in raised if r.failure}) == 1
            else "raised, one of them"
        )
        return Finding(
            "exception", f"{verb} {failure.summary}{_in_step(failure.step)}", _numbers(raised)
        )

    def _gave_up_waiting(self, rank: Rank) -> bool:
        """A framework's own watchdog raises errors that we can't know by their text."""
        stall = rank.stall
        return stall is not None and bool(stall.waiting) and stall.idle_s >= rank.hang_threshold_s

    def _crashed(self) -> list[Rank]:
        # NCCL's watchdog and gloo abort bystanders, and a Python error at exit aborts too.
        return [rank for rank in self._ranks if rank.crash not in (None, "SIGABRT", "SIGTERM")]

    def _killed(self) -> Finding | None:
        if crashed := self._crashed():
            text = f"died of {crashed[0].crash}{_in_step(crashed[0].position.step)}"
            return Finding("killed", text, _numbers(crashed))
        for stray in self.job.strays:
            if stray.crash not in (None, "SIGABRT"):
                text = (
                    f"{stray.where} died of {stray.crash} (the log does not give its global rank)"
                )
                return Finding("killed", text)
        aborted = [
            r for r in self._ranks if r.crash == "SIGABRT" and not self.stalls.is_blocked(r.rank)
        ]
        if self.job.recorded and len(aborted) == 1 and not (self._stalled or self._dead):
            if not aborted[0].position.waiting:
                return Finding(
                    "killed",
                    f"died of SIGABRT{_in_step(aborted[0].position.step)}",
                    _numbers(aborted),
                )
        if not self._dead or any(rank.handling for rank in self._ranks if rank not in self._dead):
            return None
        # A launcher that sends no SIGTERM leaves the bystanders that it kills just as silent.
        signalled = sum(bool(rank.signal) for rank in self._ranks) >= len(self._dead)
        if len(self._dead) == 1 or signalled or self._are_whole_hosts(self._dead):
            text = (
                f"stopped without a word{_in_step(self._dead[0].position.step)}, as under SIGKILL"
            )
            return Finding("killed", text, _numbers(self._dead))
        text = f"{ranks_text(_numbers(self._dead))} stopped without a word"
        return Finding("unknown", f"{text}, and the files do not show which went first")

    def _are_whole_hosts(self, ranks: list[Rank]) -> bool:
        hosts = {rank.host for rank in ranks}
        on_them = sum(rank.host in hosts for rank in self._ranks)
        return None not in hosts and on_them == len(ranks) <= len(self._ranks) / 2

    def _raised_and_stalled(self) -> Finding | None:
        """A rank in an `except` or `finally` block is at fault only if nobody else holds it up."""
        handlers = [r for r in self._ranks if r.handling]
        if not (self._stalled or self._lost_peers or self.stalls.mismatch()):
            return None
        if self._stalled and (roots := set(self.stalls.roots)):
            if len(handlers) == len(self._ranks):  # the whole program runs in such a block
                return None
            handlers = [rank for rank in handlers if rank.rank in roots]
        if not handlers or (failure := handlers[0].handling) is None:
            return None
        text = f"raised {failure.summary}{_in_step(failure.step)}, and was still handling it"
        return Finding("exception", text, _numbers(handlers))

    def _mismatched(self) -> Finding | None:
        if (found := self.stalls.mismatch()) is not None:
            wait = found.wait
            sides = sorted(found.sides.items(), key=lambda side: side[1][0] not in found.odd)
            (odd, odd_ranks), (usual, usual_ranks) = sides[0], sides[-1]
            sized = odd[0] == usual[0]
            text = (
                f"called {call_text(odd, sized)} where {ranks_text(usual_ranks)} called"
                f" {call_text(usual, sized)}, as {wait_text(wait, 'collective')}"
            )
            text = text if found.odd else f"{ranks_text(odd_ranks)} {text}"
            return Finding("mismatch", text, tuple(found.odd))
        if Cause.MISMATCH in self._causes:
            return Finding(
                "mismatch", "torch found ranks in different collectives, or with different sizes"
            )
        if self._stalled and self.stalls.is_deadlock:
            if odd_ranks := self.stalls.stray_in_deadlock():
                text = f"went into {wait_text(self.stalls.of_rank[odd_ranks[0]][0])}, and the rest into another"
                return Finding("mismatch", text, tuple(odd_ranks))
            return Finding("mismatch", "ranks wait for each other in different collectives")
        return None

    def _hang(self) -> Finding | None:
        job, stalls = self.job, self.stalls
        roots = stalls.roots
        left = [r for r in roots if job.ranks[r].finished and not job.ranks[r].signal]
        if not (self._stalled or (left and self._lost_peers)):
            return None
        if not (job.recorded or job.dumped):
            return self._hang_in_console()
        unseen = {r for wait in stalls.waits for r in wait.unsure or ()} | self.cut_short
        roots = [rank for rank in (roots if self._stalled else left) if rank not in self.cut_short]
        if not roots and (unseen or job.missing):
            text = f"the job stalled, but {ranks_text(unseen or job.missing)} left no record of it"
            return Finding("unknown", text)
        if not stalls.of_rank and (len(self._hung) < job.size or job.size == 1):
            roots = list(_numbers(self._hung))
        if roots and len(roots) <= max(1, job.size / 2):
            return Finding("hang", self._hang_text(job.ranks[roots[0]]), tuple(roots))
        if roots:
            return Finding(
                "hang",
                f"{ranks_text(stalls.of_rank or roots)} stalled, and most ranks never joined in",
            )
        if len(stalls.of_rank) < len(job.ranks):
            return Finding(
                "hang", "the ranks stopped making progress, and none is seen to wait for another"
            )
        what = wait_text(stalls.waits[0]) if len(stalls.waits) == 1 else "a collective"
        return Finding("hang", f"every rank entered {what}, and none left it")

    def _hang_text(self, rank: Rank) -> str:
        position = self.stalls.positions[rank.rank]
        wait = next((w for w in self.stalls.waits if rank.rank in w.behind), None)
        missed = f" and never entered {wait_text(wait)}" if wait else ""
        if rank.finished and not rank.signal:
            return f"exited{missed}"
        # Its last record is from just before the GIL was taken, so the step may be a later one.
        return (
            f"stalled{' with the GIL held' if rank.held_gil else _in_step(position.step)}{missed}"
        )

    def _hang_in_console(self) -> Finding:
        """A hung rank reports nothing. Nor does a bystander that the launcher ended first."""
        job, stalls = self.job, self.stalls
        quiet = [rank for rank in range(job.size) if not stalls.is_blocked(rank)]
        one_group = all(wait.group.members is not None for wait in stalls.waits)
        proven = stalls.roots if one_group and stalls.roots == quiet else []
        hidden = (
            job.abridged
            or job.strays
            or any(job.ranks[r].exit_code not in (None, -15, -9) for r in quiet if r in job.ranks)
        )
        if proven and len(proven) <= job.size / 2:
            return Finding("hang", self._hang_text(job.ranks[proven[0]]), tuple(proven))
        if len(quiet) == 1 and job.size >= 3 and not hidden:
            text = f"is the only one of the log's {job.size} ranks that did not fail waiting for a peer"
            return Finding("hang", text, tuple(quiet))
        return Finding(
            "hang", "ranks timed out waiting for a peer, and the log does not show for which"
        )

    def _terminated(self) -> Finding | None:
        told = [r for r in self._ranks if r.signal or r.cause is Cause.SIGNAL]
        if self.job.cancelled and not any(
            (r.exit_code or 0) > 0 and not r.signal and not r.failure for r in self._ranks
        ):
            if not (
                self._lost_peers
                and "STEP" in self.job.cancelled
                and "DUE TO" not in self.job.cancelled
            ):
                return Finding("terminated", f"the job was told to stop: {self.job.cancelled}")
        if not self.job.recorded:
            first = [rank for rank in self._ranks if rank.crash == "SIGTERM"]
            alone = len(first) == 1 and len(self._ranks) > 1
            return Finding("killed", "died of SIGTERM", _numbers(first)) if alone else None
        first = [rank for rank in told if rank.signal_came_first or rank.cause is Cause.SIGNAL]
        rest = [
            r
            for r in self._ranks
            if r not in told and not r.finished and r.rank not in self.cut_short
        ]
        if not first or any(rank.crash for rank in self._ranks):
            return None
        name = first[0].signal or "SIGINT"
        if not rest and len(told) > len(self._ranks) / 2 and not self.job.missing:
            return Finding(
                "terminated", f"{name} reached every rank, as in a preemption or a time limit"
            )
        if rest and all(r.lost_peer for r in rest) and not self.job.missing:
            if len(first) == len(told) == 1 or self._are_whole_hosts(first):
                return Finding("killed", f"got {name} while the rest did not", _numbers(first))
        return None

    def _unexplained(self) -> Finding | None:
        ended = [r for r in self._ranks if r.failure or r.crash or r.signal or r.exit_code]
        if not (ended or self.job.strays):
            return None
        missing = self.job.missing if self.job.recorded else []
        cause = (
            f"{ranks_text(missing)} left no file" if missing else "the files hold only consequences"
        )
        return Finding("unknown", f"the job failed or was stopped, but {cause}")

    def _slow(self) -> Finding | None:
        if not self.stragglers:
            return None
        worst = max(self.stragglers, key=lambda one: one.own_ms)
        text = (
            f"took {'up to ' * (len(self.stragglers) > 1)}{worst.own_ms:.1f} ms of own work a step"
            f" against {worst.typical_own_ms:.1f} ms, slow in {worst.slow_steps} of {worst.steps} steps"
        )
        return Finding("straggler", text, tuple(sorted(one.rank for one in self.stragglers)))

    def _quiet(self) -> Finding:
        job = self.job
        if not job.recorded:
            return Finding(
                "unknown", "these files show no failure, and can't show that there was none"
            )
        if job.missing:
            return Finding(
                "unknown", f"no failure shows, but {ranks_text(job.missing)} left no file"
            )
        if unfinished := [rank for rank in self._ranks if not rank.finished]:
            text = f"{ranks_text(_numbers(unfinished))} recorded no end"
            cause = (
                "the files were cut short"
                if self.cut_short
                else "still running, or killed together"
            )
            return Finding("unknown", f"no failure shows, but {text}: {cause}")
        text = "the one rank finished" if job.size == 1 else f"all {job.size} ranks finished"
        if self.compared >= MIN_STEPS:
            return Finding(
                "healthy", f"{text}, and none was slow in the last {self.compared} steps"
            )
        return Finding(
            "healthy", text + ", with too few timed steps to compare them" * (job.size > 1)
        )


def _numbers(ranks: Iterable[Rank]) -> tuple[int, ...]:
    return tuple(sorted(rank.rank for rank in ranks))


def _last_ordinal(rank: Rank) -> int:
    return rank.steps[-1].ordinal if rank.steps else -1


def _in_step(step: int | None) -> str:
    return "" if step is None else f" (step {step})"
