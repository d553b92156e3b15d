"""Wiring diagrams. Populations lie on an ellipse, so that no straight edge crosses one."""

import math
from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch, Patch, Rectangle
from matplotlib.path import Path

from pinglab.arguments import check_arguments
from pinglab.plots.figures import BLACK, GREY, RED, get_display_name, population_line
from pinglab.spec import ConductanceLIF, Population, Projection, Spec

_HALF_AXES = np.array([1.7, 1.0])
_MAX_RADIUS = 0.34
_BEND = 0.3


@check_arguments
def wiring(ax: Axes, spec: Spec, labels: bool = True) -> None:
    """Draw the populations and projections of `spec`.

    Cells are circles; inputs and outputs are squares. Arrows excite, red bars inhibit, and
    trainable projections are dashed. `labels` adds each projection's name, receptor and delay.
    """
    centres = _compute_centres(spec)
    radius = min(_MAX_RADIUS, 2.2 / len(centres))
    nodes = {
        cells.name: _draw_node(ax, cells, index, centres[cells.name], radius)
        for index, cells in enumerate(spec.populations)
    }
    directions = {(edge.source, edge.target) for edge in spec.projections}
    edge_counts: Counter[tuple[str, str]] = Counter()
    for projection in spec.projections:
        ends = source, target = projection.source, projection.target
        if source == target:
            path = _build_self_loop(centres[source], radius, edge_counts[ends])
            geometry: dict[str, Any] = {"path": path}
            label_position = np.array([1, 3, 3, 1]) @ np.asarray(path.vertices) / 8
        else:
            # Opposite directions bend to opposite sides, and repeats bend further.
            bend = _BEND * (1.5 * edge_counts[ends] + (ends[::-1] in directions))
            start, stop = centres[source], centres[target]
            geometry = {"posA": start, "posB": stop, "connectionstyle": f"arc3,rad={bend}"}
            geometry |= {"patchA": nodes[source], "patchB": nodes[target]}
            dx, dy = stop - start
            label_position = (start + stop + bend * np.array([dy, -dx])) / 2
        edge_counts[ends] += 1
        _draw_edge(ax, spec, projection, geometry, label_position if labels else None)
    ax.update_datalim(list(centres.values()))
    ax.margins(0.04)
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()


def _compute_centres(spec: Spec) -> dict[str, np.ndarray]:
    """Clockwise from the left: inputs, half of the cells, outputs, the other half."""
    half = math.ceil(len(spec.hidden) / 2)
    ring: list[Population] = [*spec.inputs, *spec.hidden[:half], *spec.outputs, *spec.hidden[half:]]
    leftmost = max(0, len(spec.inputs) - 1) / 2
    angles = np.pi - 2 * np.pi * (np.arange(len(ring)) - leftmost) / len(ring)
    return {
        population.name: _HALF_AXES * (np.cos(angle), np.sin(angle))
        for population, angle in zip(ring, angles, strict=True)
    }


def _draw_node(
    ax: Axes, population: Population, index: int, centre: np.ndarray, radius: float
) -> Patch:
    x, y = centre
    node: Patch
    if isinstance(population, ConductanceLIF):
        colour = population_line(population.name, index)["color"]
        node = Circle((x, y), radius, facecolor="white", edgecolor=colour, linewidth=1.4)
    else:
        side = 1.8 * radius
        node = Rectangle((x - side / 2, y - side / 2), side, side, facecolor="0.93", edgecolor=GREY)
    ax.add_patch(node)
    label = f"{get_display_name(population.name)}\n{population.size:,}"
    ax.text(x, y, label, ha="center", va="center")
    return node


def _build_self_loop(centre: np.ndarray, radius: float, repeat: int) -> Path:
    """Return a cubic Bézier curve from a node to itself, pointing away from the origin."""
    angles = math.atan2(centre[1], centre[0]) + np.array([0.6, 0.6, -0.6, -0.6])
    distances = radius * np.array([1.05, 3.6 + 2 * repeat, 3.6 + 2 * repeat, 1.15])
    points = centre + distances[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])


def _draw_edge(
    ax: Axes,
    spec: Spec,
    projection: Projection,
    geometry: dict[str, Any],
    label_position: np.ndarray | None,
) -> None:
    is_inhibitory = _is_inhibitory(spec, projection)
    colour = RED if is_inhibitory else BLACK
    head = "|-|,widthA=0,widthB=0.4" if is_inhibitory else "-|>"
    dash = "--" if projection.trainable else "-"
    arrow = FancyArrowPatch(
        color=colour, linestyle=dash, arrowstyle=head, mutation_scale=11, shrinkB=3, **geometry
    )
    ax.add_patch(arrow)
    if label_position is not None:
        x, y = label_position
        delay = f"{projection.delay_ms:g} ms" if projection.delay_ms else None
        label = "\n".join(filter(None, [projection.name, projection.receptor, delay]))
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        ax.text(x, y, label, color=colour, fontsize="small", ha="center", va="center", bbox=box)


def _is_inhibitory(spec: Spec, projection: Projection) -> bool:
    """Whether the receptor's reversal potential is below the target's threshold."""
    target = spec.population(projection.target)
    if projection.receptor is None or not isinstance(target, ConductanceLIF):
        return False
    cells = spec.cells(target.name)
    limit_mv = np.min(cells.threshold_mv if target.has_threshold else cells.leak_reversal_mv)
    return bool(spec.receptor(projection.receptor).reversal_mv < limit_mv)
