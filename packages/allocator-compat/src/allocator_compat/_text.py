"""Results for a person: the answer first, then the evidence, then what to do."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ._settings import VARIABLE
from ._shared.cli import printable, table
from ._shared.sizes import format_size

if TYPE_CHECKING:  # each of these prints itself through this module
    from ._analysis.baseline import SelfCheck
    from ._analysis.diff import Difference
    from ._analysis.explain import Explanation
    from ._analysis.finding import Finding
    from ._analysis.replay import DeviceReplay, Replay
    from ._analysis.tune import DeviceTuning, Tuning
    from ._job.doctor import Diagnosis
    from ._snapshot import Estimate

_WIDTH = 100
_ROWS = 8
_MAX_RANK_ROWS = 32
_MOMENTS = {
    "oom": "At the OOM",
    "peak": "At the peak of live memory",
    "end": "At the end",
    "message": "In the message",
}


def explanation_text(explanation: Explanation) -> str:
    lead = explanation.findings[0]
    return _paragraphs(
        _wrap(f"{explanation.verdict}: {explanation.summary}"),
        _comparison(explanation.findings) if len(explanation.findings) > 1 else "",
        *_evidence(lead, names_file=len(explanation.findings) > 1),
        _bullets("What to do", lead.advice),
        _bullets("Notes", lead.notes),
        _bullets("Skipped", explanation.skipped[:_ROWS]),
    )


def replay_text(replay: Replay) -> str:
    return _paragraphs(*(part for device in replay.devices for part in _replayed(device)))


def tuning_text(tuning: Tuning) -> str:
    return _paragraphs(*(part for device in tuning.devices for part in _tuned(device)))


def estimate_text(estimate: Estimate) -> str:
    older = estimate.preexisting_bytes
    return _paragraphs(
        _wrap(
            f"On a GPU this would peak at {_size(estimate.peak_allocated_bytes)} allocated and"
            f" {_size(estimate.peak_reserved_bytes)} reserved."
            + f" Tensors from before the step are {_size(older)} of that."
            * bool(older)
        ),
        _bullets("Left out", estimate.left_out),
    )


def difference_text(difference: Difference) -> str:
    lines = difference.lines
    shown = lines if len(lines) <= 3 * _ROWS else lines[: 2 * _ROWS] + lines[-_ROWS:]
    rows = [
        (
            _signed(change.growth_bytes),
            _size(change.before_bytes),
            _size(change.after_bytes),
            f"{change.after_blocks - change.before_blocks:+,}",
            change.line,
        )
        for change in shown
    ]
    return _paragraphs(
        f"Live memory changed by {_signed(difference.live_growth_bytes)}, and reserved memory by"
        f" {_signed(difference.reserved_growth_bytes)}.",
        table(["change", "before", "after", "blocks", "line"], rows, align=">>>><") if rows else "",
        f"{len(lines) - len(shown)} smaller changes are in --json." if shown != lines else "",
    )


def diagnosis_text(diagnosis: Diagnosis) -> str:
    where = f"{diagnosis.devices} {diagnosis.accelerator} device(s)"
    problems = [
        f"{problem.variable}{f' ({problem.setting})' if problem.setting else ''}: {problem.reason}"
        for problem in diagnosis.problems
    ]
    count = f"{len(problems)} problem(s)" if problems else "no problem"
    rows = [(feature.name, feature.status, feature.since or "") for feature in diagnosis.features]
    return _paragraphs(
        f"torch {diagnosis.torch_version} with {where if diagnosis.devices else 'no accelerator'};"
        f" {count} in the environment.",
        _bullets("Ignored or refused", problems),
        f"In force: {diagnosis.variable}={diagnosis.conf}" if diagnosis.variable else "",
        table(["feature", "here", "in torch from"], rows, align="<<<"),
        "" if diagnosis.devices else "With no accelerator, none of these can be used here.",
        _wrap("Settings that this torch knows: " + ", ".join(diagnosis.settings)),
    )


def _comparison(findings: tuple[Finding, ...]) -> str:
    rows = [
        (
            "?" if finding.rank is None else finding.rank,
            "?" if finding.device is None else finding.device,
            finding.verdict,
            "yes" if finding.ran_out else "no",
            *map(_size, (finding.live_bytes, finding.reserved_bytes, finding.stranded_bytes)),
            _size(finding.external_bytes),
            finding.source.rpartition("/")[2],
        )
        for finding in findings[:_MAX_RANK_ROWS]
    ]
    header = ["rank", "device", "verdict", "OOM", "live", "reserved", "stranded", "outside", "file"]
    rest = len(findings) - len(rows)
    return table(header, rows, align=">><<>>>><") + (f"\n{rest} more are in --json." * bool(rest))


def _evidence(finding: Finding, *, names_file: bool) -> Iterator[str]:
    places = {
        "event": finding.event,
        "device": finding.device,
        "rank": finding.rank,
        "in": finding.source if names_file else None,
    }
    place = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
    peak = finding.peak_reserved_bytes
    parts = finding.live_bytes, finding.stranded_bytes, finding.private_free_bytes
    cached = (finding.reserved_bytes or 0) - sum(part or 0 for part in parts)
    figures = {
        "live": finding.live_bytes,
        "stranded (free, but beside live blocks)": finding.stranded_bytes,
        "free in private pools": finding.private_free_bytes or None,
        "cached (free, and can be released)": max(cached, 0) or None,
        "reserved": finding.reserved_bytes,
        "reserved at most, at another time": None if peak == finding.reserved_bytes else peak,
        "requested": finding.request_bytes,
        "left to reserve": finding.headroom_bytes,
        "held outside torch": finding.external_bytes,
        "device total": finding.total_bytes,
    }
    rows = [(f"  {name}", _size(value)) for name, value in figures.items() if value is not None]
    if rows:
        title = _MOMENTS[finding.moment] + (f" ({place})" if place else "")
        yield f"{title}:\n" + table(rows[0], rows[1:])
    growing = finding.growth.lines if finding.growth else ()
    for title, lines in (("growing", growing), ("held", finding.holders[:_ROWS])):
        if lines:
            held = [(_size(line.size_bytes), f"{line.blocks:,}", line.line) for line in lines]
            yield table([title, "blocks", "allocated at"], held, align=">><")
    if finding.pins:
        pins = [
            (_size(pin.segment_bytes), _size(pin.live_bytes), pin.blocks, pin.line)
            for pin in finding.pins[: _ROWS // 2]
        ]
        yield table(["segment", "pinned by", "blocks", "allocated at"], pins, align=">>><")


def _replayed(result: DeviceReplay) -> Iterator[str]:
    peaks = (
        f"Peak reserved is {_size(result.peak_reserved_bytes)}, against"
        f" {_size(result.recorded_peak_reserved_bytes)} recorded."
    )
    if result.oom:
        assert result.oom_event is not None
        when = "before the trace begins" if result.oom_event < 0 else f"at event {result.oom_event}"
        outcome = f"out of memory {when}, on a request for {_size(result.oom_request_bytes)}."
    else:
        outcome = "no OOM."
    if result.exact:
        match = "Exact: the same segment events at the same requests."
    elif result.self_check is None:
        match = f"Not exact: the model departs at event {result.first_difference_event}."
    else:
        match = ""
    yield _wrap(f"Device {result.device}: {outcome} {peaks} {match}")
    rows = [
        ("  events", f"{result.events:,}"),
        ("  settings", result.conf or "default"),
        (
            "  capacity",
            "no limit" if result.capacity_bytes is None else _size(result.capacity_bytes),
        ),
        ("  peak allocated", _size(result.peak_allocated_bytes)),
    ]
    yield table(rows[0], rows[1:], align="<<")
    yield _trust(result.self_check, "peak reserved", result.unconfirmed_rules)
    yield _bullets("Notes", result.notes)


def _tuned(result: DeviceTuning) -> Iterator[str]:
    yield _wrap(f"Device {result.device}: {result.summary}")
    if result.conf:
        yield f"    export {VARIABLE}={shlex.quote(result.conf)}"
    better = [candidate for candidate in result.candidates if candidate.min_capacity_bytes]
    rows = [(candidate.conf, _mib(candidate.min_capacity_bytes or 0)) for candidate in better]
    rows.append(("as recorded", _mib(result.baseline_min_capacity_bytes)))
    rows.append((f"{len(result.candidates) - len(better)} others", "no better"))
    yield table(["settings", "smallest capacity"], rows)
    yield _trust(result.self_check, "the smallest capacity", result.unconfirmed_rules)
    yield _bullets("Notes", result.notes)


def _trust(check: SelfCheck | None, figure: str, rules: tuple[str, ...]) -> str:
    sentences = []
    if check is not None:
        sentences.append(
            f"Self-check: under the recorded settings this method gives {figure} as"
            f" {_mib(check.modelled_bytes)} for {_mib(check.recorded_bytes)}, an error of"
            f" {check.error_bytes / max(check.recorded_bytes, 1):.1%}."
        )
    if rules:
        sentences.append(f"Rules used that no real allocator has confirmed: {', '.join(rules)}.")
    elif check is not None:
        sentences.append(
            "The model's rules match torch's own CUDA allocator, run without a GPU. A real driver"
            " may need some margin."
        )
    return "\n".join(map(_wrap, sentences))


def _size(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else format_size(size_bytes)


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):,.0f} MiB"


def _signed(size_bytes: int) -> str:
    return ("+" if size_bytes > 0 else "") + format_size(size_bytes)


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _bullets(title: str, items: Iterable[str]) -> str:
    lines = [_wrap(item, "  - ", "    ") for item in items]
    return "\n".join([f"{title}:", *lines]) if lines else ""


def _paragraphs(*parts: str) -> str:
    return printable("\n\n".join(part for part in parts if part))
