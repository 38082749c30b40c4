"""The kinds of chart. Each takes plain values, and gives the drawing of a figure."""

import colorsys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Concatenate, ParamSpec

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Ellipse
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray
from PIL import Image

from unskew.reporting.blocks import Drawing

INK, MUTED, FAINT, RULE = "#1c2430", "#5b6675", "#aab3bf", "#e3e7ec"
PALETTE = (
    *("#1f63c6", "#e07b1a", "#1a9a74", "#c8467e", "#7d5bc4"),
    *("#8a6a3b", "#2aa7c9", "#a3a018", "#cf3b30", "#7c8794"),
)
MOST_TICKS = 24
MOST_WRITTEN_CELLS = 12
LEGEND_CHARACTERS = 60

Values = Sequence[float]
P = ParamSpec("P")


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    x: Values
    y: Values
    band: tuple[Values, Values] | None = None
    dot: tuple[float, float] | None = None


@dataclass(frozen=True)
class Cloud:
    """A group of examples in a plane."""

    label: str
    colour: str
    mean: Values
    deviation: Values
    points: NDArray[Any]


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Drawing]:
    """Drawing is slow, so it waits until a figure is rendered and has its axes."""
    return lambda *values, **named: lambda axes: draw(axes, *values, **named)


def colours_of(labels: Collection[str]) -> dict[str, str]:
    """The same in every figure: blue for dfl, orange for fedavg, grey for training alone."""
    usual = {"dfl": PALETTE[0], "fedavg": PALETTE[1], "local": PALETTE[-1]}
    taken = {usual[label] for label in labels if label in usual}
    free = cycle(colour for colour in PALETTE if colour not in taken)
    return {label: usual.get(label) or next(free) for label in labels}


def class_colours(classes: Sequence[str]) -> dict[str, str]:
    """From all of a run's classes, so that a class keeps its colour where others are absent."""
    return {name: nth_colour(place) for place, name in enumerate(classes)}


def nth_colour(place: int) -> str:
    """Beyond the palette, each hue is a golden angle from the last."""
    if place < len(PALETTE):
        return PALETTE[place]
    return to_hex(colorsys.hls_to_rgb(place * 0.381966 % 1, 0.3 + 0.15 * (place % 3), 0.6))


@chart
def unit_square(
    axes: Axes,
    curves: Sequence[Line],
    x_label: str,
    y_label: str,
    diagonal: bool = False,
    legend: str | None = None,
) -> None:
    """Shares against shares, always from 0 to 1. `legend` is the title of one."""
    if diagonal:
        axes.plot([0, 1], [0, 1], color=FAINT, linewidth=0.9, linestyle="dashed")
    handles: list[Artist] = []
    for curve in curves:
        style: dict[str, Any] = {"color": curve.colour, "clip_on": False, "zorder": 3}
        marker = "o" if len(curve.x) <= 12 else ""
        handles += axes.plot(curve.x, curve.y, marker=marker, markersize=3.5, **style)
        if curve.dot:
            axes.plot(*curve.dot, "o", markersize=7, mec="white", **style)
    ticks = np.linspace(0, 1, 6), ["0", "0.2", "0.4", "0.6", "0.8", "1"]
    axes.set_xticks(*ticks)
    axes.set_yticks(*ticks)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=x_label, ylabel=y_label)
    axes.grid()
    if legend:
        names = [f" {curve.label}" for curve in curves]
        box: dict[str, Any] = {"frameon": True, "edgecolor": "none", "framealpha": 0.85}
        axes.legend(handles, names, title=legend, loc="lower right", borderaxespad=0.4, **box)


@chart
def forest(axes: Axes, sites: Mapping[str, Mapping[str, Any]], x_label: str) -> None:
    """A row per site: its score in % with the interval, beside going alone and a constant."""
    marks: dict[str, tuple[str, dict[str, Any]]] = {
        "score": ("the model", {"marker": "o", "color": INK, "markersize": 6, "zorder": 4}),
        "alone": ("alone", {"marker": "o", "color": MUTED, "mfc": "white", "markersize": 8}),
        "constant": ("constant", {"marker": "|", "color": MUTED, "markersize": 13, "mew": 1.5}),
    }
    for row, site in enumerate(sites.values()):
        if site["interval"]:
            axes.hlines(row, *np.multiply(100, site["interval"]), color=FAINT, linewidth=3)
    handles: dict[str, Artist] = {}
    for key, (label, style) in marks.items():
        x = 100 * np.array([site[key] for site in sites.values()], float)
        if not np.isnan(x).all():
            (handles[label],) = axes.plot(x, range(len(x)), linestyle="", clip_on=False, **style)
    _name_rows(axes, sites, x_label, 6)
    axes.set_xlim(axes.get_xlim()[0] - 2, 100)
    axes.grid(axis="x")
    _legend(axes, list(handles.values()), list(handles))


@chart
def effects(axes: Axes, rows: Mapping[str, Values], x_label: str, as_ratios: bool) -> None:
    """A row for each estimate and the ends of its interval. Ratios are given as logarithms."""
    values = np.array([*rows.values()])
    middle, low, high = (np.exp(values.clip(-20, 20)) if as_ratios else values).T
    axes.axvline(int(as_ratios), color=FAINT, linewidth=0.9, linestyle="dashed")
    axes.hlines(range(len(rows)), low, high, color=MUTED, linewidth=1.4)
    axes.plot(middle, range(len(rows)), "s", color=INK, markersize=4.5)
    _name_rows(axes, rows, x_label, longest=30)
    if as_ratios:
        span = max(high.max(), 1) / min(low.min(), 1)
        steps = (1,) if span > 200 else (1, 2, 5)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=steps) if span > 4 else MaxNLocator(5))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(axis="x")


@chart
def lines(
    axes: Axes, series: Sequence[Line], x_label: str, y_label: str, log: bool = False
) -> None:
    handles: list[Artist] = []
    for line in series:
        marker = "o" if len(line.x) <= 12 else ""
        handles += axes.plot(line.x, line.y, color=line.colour, marker=marker, markersize=2.5)
        if line.band and line.band[0] != line.band[1]:
            axes.fill_between(line.x, *line.band, color=line.colour, alpha=0.16, linewidth=0)
    values = np.concatenate([line.y for line in series])
    if log and values.size and values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    places = {x for line in series for x in line.x}
    if all(isinstance(x, int) for x in places):
        spaced = MaxNLocator(6, integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(FixedLocator(sorted(places)) if len(places) <= 4 else spaced)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(axis="y")
    _legend(axes, handles, [line.label for line in series])


@chart
def dots(
    axes: Axes,
    rows: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    colours: Mapping[str, str],
    x_label: str,
) -> None:
    """A row per site and a dot per method, about a line at zero."""
    handles: list[Artist] = []
    for label, values in series.items():
        x = np.array(values, float)
        handles += axes.plot(x, range(len(rows)), "o", color=colours[label], markersize=5)
    axes.axvline(0, color=INK, linewidth=0.8)
    _name_rows(axes, rows, x_label)
    axes.grid(axis="y")
    _legend(axes, handles, list(series))


@chart
def intervals(
    axes: Axes, estimates: Mapping[str, Mapping[str, Any]], colours: Mapping[str, str], x_label: str
) -> None:
    """A row per method: its mean in %, and its interval where there is one."""
    for row, (label, estimate) in enumerate(estimates.items()):
        mean, interval = 100 * estimate["mean"], 100 * (estimate["interval"] or 0)
        axes.plot([mean - interval, mean + interval], [row, row], color=colours[label], alpha=0.45)
        axes.plot(mean, row, "o", color=colours[label], markersize=7)
        axes.annotate(f"{mean:.1f}", (mean, row), (0, 7), textcoords="offset points", ha="center")
    low, high = np.add(axes.get_xlim(), [-1, 1])  # so that a tiny gap does not look large
    _name_rows(axes, estimates, x_label)
    axes.set(xlim=(low, min(high, 101)), ylim=(len(estimates) - 0.5, -0.7))
    axes.grid(axis="x")


@chart
def bars(
    axes: Axes,
    groups: Sequence[str],
    series: Mapping[str, Values],
    colours: Mapping[str, str],
    y_label: str,
    chance: Values = (),
) -> None:
    """Percentages side by side in each group, with a dashed line at its chance level."""
    places, width = np.arange(len(groups)), 0.8 / max(2, len(series))
    handles: list[Any] = []
    for index, (label, values) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * width
        handles.append(axes.bar(places + offset, values, 0.9 * width, color=colours[label]))
        axes.bar_label(handles[-1], fmt="%.0f", padding=2, fontsize=8)
    labels = list(series)
    if chance:
        ends = places - 0.44, places + 0.44
        handles.append(axes.hlines(chance, *ends, colors=INK, linestyles="dashed", linewidth=0.9))
        labels.append("chance")
    axes.set_xticks(places, [short(group, 60 // len(groups)) for group in groups])
    axes.set(ylabel=y_label, ylim=(0, 108))
    _legend(axes, handles, labels)


@chart
def matrix(
    axes: Axes,
    percentages: NDArray[Any],
    rows: Sequence[str],
    columns: Sequence[str],
    x_label: str,
    y_label: str,
    highest: float = 100,
) -> None:
    """Cells carry their values while those fit; past that, a colour bar does."""
    image = axes.imshow(
        percentages, cmap="Blues", vmin=0, vmax=highest, aspect="auto", interpolation="none"
    )
    if max(percentages.shape) <= MOST_WRITTEN_CELLS:
        for (row, column), value in np.ndenumerate(percentages):
            if round(value):
                colour = "white" if value > 0.55 * highest else INK
                style: dict[str, Any] = {"ha": "center", "va": "center", "size": 7, "color": colour}
                axes.text(column, row, f"{value:.0f}", in_layout=False, **style)
    else:
        axes.figure.colorbar(image, ax=axes, format="{x:g}%")
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        ticks = range(0, len(names), 1 if len(names) <= MOST_TICKS else len(names) // 10)
        axis.set_ticks(ticks, [short(names[tick]) for tick in ticks], size=7.5)
    if max(map(len, columns)) * min(len(columns), MOST_TICKS) > 40:
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[:].set_visible(False)


@chart
def clouds(axes: Axes, groups: Sequence[Cloud]) -> None:
    """Each group's centre, amid its examples or, without them, an ellipse of one deviation."""
    handles: list[Artist] = []
    for group in groups:
        colour = group.colour
        (x, y), (width, height) = group.mean, 2 * np.array(group.deviation)
        if len(group.points):
            axes.plot(*group.points.T, "o", color=colour, markersize=3, alpha=0.6, mew=0)
        else:
            axes.add_patch(Ellipse((x, y), width, height, color=colour, fill=False, alpha=0.7))
        handles += axes.plot(x, y, "o", color=colour, markersize=7.5, mec="white", zorder=3)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)
    if len(groups) <= len(PALETTE):  # past that, it would crowd the figure out
        _legend(axes, handles, [group.label for group in groups])


@chart
def pictures(
    axes: Axes, rows: Mapping[str, Sequence[NDArray[Any]]], columns: Sequence[str] = ()
) -> None:
    """A labelled row of equally large RGB images for each name."""
    side = len(next(iter(rows.values()))[0])
    cell = side + max(2, side // 12)
    sheet = np.full((cell * len(rows), cell * max(map(len, rows.values())), 3), 255, np.uint8)
    for row, images in enumerate(rows.values()):
        for column, image in enumerate(images):
            sheet[row * cell :, column * cell :][:side, :side] = image
    axes.imshow(sheet, interpolation="none")
    axes.set_yticks(np.arange(len(rows)) * cell + side / 2, [short(row) for row in rows], size=7.5)
    names = [short(column, 54 // len(columns)) for column in columns]
    axes.set_xticks(np.arange(len(columns)) * cell + side / 2, names, size=7)
    axes.spines[:].set_visible(False)


def heated(image: NDArray[Any], heat: NDArray[Any]) -> NDArray[Any]:
    """The image in grey under a coarse map in [0, 1]."""
    fine = Image.fromarray(heat).resize(image.shape[1::-1], Image.Resampling.BILINEAR)
    glow = 255 * colormaps["inferno"](np.asarray(fine))[..., :3]
    return np.asarray(0.3 * image.mean(2, keepdims=True) + 0.7 * glow, np.uint8)


def _name_rows(
    axes: Axes, names: Collection[str], x_label: str, x_ticks: int = 5, longest: int = 18
) -> None:
    axes.locator_params("x", nbins=x_ticks)
    axes.set_yticks(range(len(names)), [short(name, longest) for name in names])
    axes.set(xlabel=x_label, ylim=(len(names) - 0.5, -0.5))


def _legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    # Matplotlib hides a label that starts with an underscore.
    names = [f" {short(label, 26)}" for label in labels]
    fits_a_line = sum(len(name) + 3 for name in names) <= LEGEND_CHARACTERS
    columns = len(names) if fits_a_line else LEGEND_CHARACTERS // (max(map(len, names)) + 3)
    axes.figure.legend(handles, names, loc="outside upper left", ncols=columns)


def short(text: str, most: int = 18) -> str:
    """Names often differ only at their end, so the middle goes."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\N{HORIZONTAL ELLIPSIS}{text[-((most - 1) // 2) :]}"
