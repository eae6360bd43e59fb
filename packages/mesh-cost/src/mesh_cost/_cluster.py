"""A cluster, and the price of a collective on it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _file
from ._collectives import Price, parse_op
from ._device import Device
from ._prices.curve import Curve
from ._prices.model import Model
from ._prices.placement import MAX_RANKS, Placement, place
from ._prices.table import FREE, Table, build_table
from ._shared.errors import InputError
from ._shared.inputs import StrPath

PRESETS = ("a100", "h100", "h200", "b200", "gb200-nvl72")

_MAX_BYTES = 2**63
_REMEMBERED_GROUPS = 4096


@dataclass(frozen=True)
class Cluster:
    """Nodes, the wires between their GPUs, and what was measured on them.

    Get one from `Cluster.preset`, `Cluster.load` or `calibrate`. It can be pickled, and
    gives the same prices in every process.

    >>> Cluster.preset("h100").price("all_gather", 2**28, ranks=range(8)).basis
    'measured'
    """

    name: str
    gpus_per_node: int
    #: GPUs that reach each other without the network: a node's, or a rack's for NVL72.
    gpus_per_domain: int
    #: None if the cluster was calibrated without a base.
    device: Device | None
    #: Where the numbers come from.
    sources: tuple[str, ...] = field(repr=False)
    _fabrics: tuple[str, ...] = field(repr=False)
    _model: Model = field(repr=False)
    _curves: tuple[Curve, ...] = field(repr=False)
    _tables: dict[tuple[str, Placement], Table] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _groups: dict[tuple[Any, ...], tuple[Sequence[int], Table]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def preset(cls, name: str) -> Cluster:
        """A healthy cluster of a100, h100, h200, b200 or gb200-nvl72. Raises ValueError."""
        if (known := str(name).strip().lower().replace("_", "-")) not in PRESETS:
            raise InputError(f"no preset is called {name!r}; choose from {', '.join(PRESETS)}")
        return cls.load(Path(__file__).with_name("_presets") / f"{known}.json")

    @classmethod
    def load(cls, path: StrPath) -> Cluster:
        """Read a cluster file. Raises a ValueError that names the file and the faulty key."""
        return cls(**_file.read_cluster(path))

    def save(self, output: StrPath) -> None:
        """Write a cluster file, which can be edited and loaded again."""
        _file.write_cluster(self, output)

    def price(self, op: str, nbytes: float, *, ranks: Sequence[int]) -> Price:
        """The time of one collective, in microseconds, on the global `ranks`.

        `nbytes` is the full buffer, as nccl-tests prints it: the output of all_gather, the
        input of reduce_scatter, all that one rank sends in all_to_all. In send_recv each
        rank sends `nbytes` to the next. Raises ValueError for bad arguments, and for a
        fabric that this cluster knows nothing about.
        """
        # Hashing every rank would cost more than the rest, so a few of them make the key.
        try:
            count = len(ranks)
            seen, table = self._groups[op, count, ranks[0], ranks[count // 2], ranks[-1]]
            if seen is not ranks and (type(seen) is not type(ranks) or seen != ranks):
                table = self._meet(op, ranks)
        except (LookupError, TypeError, OverflowError):
            table = self._meet(op, ranks)
        try:
            valid = 0 <= nbytes < _MAX_BYTES
        except TypeError:
            valid = False
        if not valid:
            raise InputError(f"nbytes must be a number of bytes from 0 to 2**63, not {nbytes!r}")
        return table.price(float(nbytes))

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the caches, so that equal clusters make equal keys for a compiler's cache.
        return type(self), tuple(getattr(self, f.name) for f in dataclasses.fields(self) if f.init)

    def _meet(self, op: str, ranks: Sequence[int]) -> Table:
        if isinstance(ranks, range) and ranks[MAX_RANKS:]:
            raise InputError(f"ranks: {ranks} is over the limit of {MAX_RANKS:,} ranks")
        table = self._table(parse_op(op), place(ranks, self.gpus_per_node, self.gpus_per_domain))
        if type(ranks) in (list, tuple, range):
            if len(self._groups) >= _REMEMBERED_GROUPS:
                self._groups.clear()
            key = (op, len(ranks), ranks[0], ranks[len(ranks) // 2], ranks[-1])
            self._groups[key] = (ranks[:], table)  # a copy of a list, which its owner may change
        return table

    def _table(self, op: str, placement: Placement) -> Table:
        if placement.ranks == 1:
            return FREE
        if (table := self._tables.get((op, placement))) is None:
            if ("network" if placement.uses_network else "link") not in self._fabrics:
                where = "between" if placement.uses_network else "inside"
                unit = "nodes" if self.gpus_per_domain == self.gpus_per_node else "NVLink domains"
                raise UnknownFabricError(
                    f"{self.name}: nothing was measured {where} {unit}, so {op} on {placement}"
                    " (nodes x ranks a node) has no price; calibrate with such a measurement,"
                    " or with --base PRESET"
                )
            table = build_table(op, placement, self._model, self._curves)
            self._tables[op, placement] = table
        return table


class UnknownFabricError(InputError):
    """The group uses wires that the cluster has no figures for."""


def open_cluster(text: Cluster | StrPath) -> Cluster:
    """A cluster as it is, the preset of this name, or else the file."""
    if isinstance(text, Cluster):
        return text
    if isinstance(text, os.PathLike):
        return Cluster.load(text)
    if not isinstance(text, str):
        raise TypeError(
            f"expected a Cluster, a preset's name or a cluster file, but got {type(text).__name__}"
        )
    if text.strip().lower().replace("_", "-") in PRESETS:
        return Cluster.preset(text)
    if text != "-" and not Path(text).exists():
        raise InputError(f"{text}: no such file, and no such preset ({', '.join(PRESETS)})")
    return Cluster.load(text)
