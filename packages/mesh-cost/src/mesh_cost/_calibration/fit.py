"""Fitting the physical model to curves. The only module that needs numpy and scipy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from .._file import LARGEST, SMALLEST
from .._prices.curve import Curve
from .._prices.model import Model, Route, route, time_us

#: How far each constant may stray from its starting value before the data must insist, in
#: natural logarithms. Those with a second name keep their ratio to that one, so that a
#: cluster which is slower all round (gloo on a CPU) needs no special case.
PRIORS: dict[str, tuple[float, str | None]] = {
    "launch_us": (1.5, None),
    "link_gb_per_s": (3.0, None),
    "link_hop_us": (0.8, "launch_us"),
    "network_gb_per_s": (3.0, None),
    "network_hop_us": (1.5, None),
    "nics_per_node": (0.5, None),
    "link_peer_us": (1.5, "link_hop_us"),
    "network_peer_us": (1.0, "network_hop_us"),
    "link_p2p_efficiency": (0.2, None),
    "network_p2p_efficiency": (0.3, None),
    "link_tree_efficiency": (0.15, None),
    "network_tree_efficiency": (0.15, None),
    "link_eager_efficiency": (0.3, None),
    "network_eager_efficiency": (0.4, None),
    "link_bulk_latency": (0.3, None),
    "network_bulk_latency": (0.3, None),
    "local_copy": (0.3, None),
    "ring_pacing": (0.5, None),
    "tree_setup_us": (1.0, "launch_us"),
}
#: The model's typical error at one point, beyond which a point counts for less.
POINT_ERROR = 0.12
#: Neighbouring sizes err together, so a curve is worth no more than this many points.
POINTS_A_CURVE = 8


def fit_model(curves: Sequence[Curve], start: Model) -> Model:
    """The most probable constants, given the curves and that they resemble `start`."""
    names = list(PRIORS)
    centre = np.log([getattr(start, name) for name in names])
    prior = np.zeros((len(names), len(names)))
    link_seen = any(not curve.placement.uses_network for curve in curves)
    for i, (name, (width, anchor)) in enumerate(PRIORS.items()):
        # Across nodes, a slow link and a slow network look alike, and the network is likelier.
        prior[i, i] = 1 / (width if link_seen or name != "link_gb_per_s" else 0.3)
        if anchor:
            prior[i, names.index(anchor)] = -1 / width
    counts = [len(curve.sizes_bytes) for curve in curves]
    routes: Any = np.repeat([route(c.op, c.placement) for c in curves], counts, axis=0).T
    way = Route(*routes)
    sizes: Any = np.concatenate([curve.sizes_bytes for curve in curves]).astype(float)
    log_times = np.log(np.concatenate([curve.times_us for curve in curves]))
    weights = np.repeat([math.sqrt(min(POINTS_A_CURVE / count, 1)) for count in counts], counts)

    def residuals(logs: Any) -> Any:
        """For a matrix of trial constants, one row of residuals each."""
        model = Model(**dict(zip(names, np.exp(logs).T[..., None], strict=True)))
        error = (np.log(time_us(model, way, sizes)) - log_times) / POINT_ERROR
        softened = error * np.sqrt(2 / (1 + np.sqrt(1 + error**2)))  # grows like |error|, squared
        return np.concatenate([softened * weights, (logs - centre) @ prior.T], axis=-1)

    def jacobian(logs: Any) -> Any:
        step = 1e-6
        return ((residuals(logs + step * np.eye(len(names))) - residuals(logs)) / step).T

    lower, upper = (np.full(len(names), math.log(bound)) for bound in (2 * SMALLEST, LARGEST / 2))
    guess = np.clip(centre, lower + 0.01, upper - 0.01)
    guess[names.index("nics_per_node")] -= 0.01  # off the corner, where it has no gradient
    best = least_squares(residuals, guess, jacobian, (lower, upper), ftol=1e-5, max_nfev=100)
    fitted = {
        name: float(f"{value:.4g}") for name, value in zip(names, np.exp(best.x), strict=True)
    }
    return dataclasses.replace(start, **fitted)
