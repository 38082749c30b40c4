"""Notices numbered images that are frames of videos, or slices, and keeps each run together."""

import re
from dataclasses import replace

import numpy as np

from unskew.data.sources.raw import RawDataset
from unskew.metrics import Array
from unskew.names import warn
from unskew.randomness import generator

FEWEST_IMAGES = 20
REACH = 4
"""A run ends where so many frames before a place look unlike so many after it."""
WEAK, STILL = 0.4, 0.9
"""A likeness below this share of the usual one ends a run. Only frames are as alike as `STILL`."""
MOST_RUNS, USUAL_RUN = 9, 40
"""A run that holds two videos does no harm, and a video in two runs does, so cuts are few."""
PAIRS = 2000


def with_videos(dataset: RawDataset) -> RawDataset:
    """Where nothing else names the patients, and neighbours are far more alike than chance."""
    rows = sorted(dataset.readable, key=lambda row: _natural(dataset.annotations[row].name))
    if len(rows) < FEWEST_IMAGES or any(dataset.groups) or dataset.input.has_slices:
        return dataset
    looks, rng = np.stack([_look(dataset.inputs[row]) for row in rows]), generator(0, "videos")
    looks -= looks.mean(0)
    looks /= np.linalg.norm(looks, axis=1, keepdims=True) + 1e-9

    def likeness(first: Array, second: Array) -> Array:
        return np.array([(looks[a] @ looks[b].T).max() for a, b in zip(first, second, strict=True)])

    places = np.arange(1, len(rows))[:, None]
    strangers = rng.integers(len(rows), size=(2, PAIRS, 1))
    usual = np.quantile(likeness(*strangers[:, (strangers[0] != strangers[1])[:, 0]]), 0.75)
    if np.mean(likeness(places - 1, places) > min(usual, STILL)) < 0.7:
        return dataset
    before, after = places - 1 - np.arange(REACH), places + np.arange(REACH)
    links = likeness(before.clip(0), after.clip(max=len(rows) - 1))
    is_cut, weak = np.zeros(len(links), bool), WEAK * np.median(links)
    for _ in range(max(MOST_RUNS, len(rows) // USUAL_RUN) - 1):
        if links[place := links.argmin()] < weak:
            is_cut[place] = True
            links[max(place - REACH, 0) : place + REACH + 1] = np.inf
    annotations, first = list(dataset.annotations), rows[0]
    for row, starts in zip(rows, [True, *is_cut], strict=True):
        first = row if starts else first
        annotations[row] = replace(annotations[row], group=f"from {dataset.infos[first].picture}")
    warn(
        f"{dataset.where}: neighbouring images look like frames of one video or scan, so they are "
        f"kept together in {is_cut.sum() + 1} runs. A manifest with a group for each patient is "
        "surer. If they are unrelated, pass --column group=none."
    )
    return replace(dataset, annotations=annotations, grouped_by="runs of frames")


def _look(picture: Array) -> Array:
    cell = len(picture) // 8
    return np.asarray(picture.reshape(8, cell, 8, cell, 3).mean((1, 3)).ravel())


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
