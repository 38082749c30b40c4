"""The test noise in a difference between two methods, from their runs' private records."""

import math
from collections import defaultdict
from collections.abc import Mapping

from unskew.analysis.summary import Draw
from unskew.metrics.uncertainty import standard_error
from unskew.runs.folder import RunFolder
from unskew.runs.records import read_tested

Runs = Mapping[Draw, RunFolder]


def client_errors(metric: str, ours: Runs, theirs: Runs) -> dict[str, float]:
    """The standard error of each site's mean difference. Empty if some records are absent."""
    pairs = defaultdict(list)
    for draw in sorted(ours.keys() & theirs.keys()):
        for client in ours[draw].read_manifest()["clients"]:
            first, second = (read_tested(runs[draw].client(client)) for runs in (ours, theirs))
            if not (first and second and len(first.labels) == len(second.labels)):
                return {}
            if len(first.labels):
                pairs[client].append((first, second))
    return {client: standard_error(metric, each) for client, each in pairs.items()}


def mean_error(metric: str, ours: Runs, theirs: Runs) -> float | None:
    """The standard error of the mean over sites."""
    errors = client_errors(metric, ours, theirs)
    return math.hypot(*errors.values()) / len(errors) if errors else None
