"""The test noise in a method's score or in its lead on another, from the runs' private records."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from unskew.analysis.summary import Draw
from unskew.metrics.uncertainty import Tested, standard_error
from unskew.runs.folder import RunFolder
from unskew.runs.records import read_tested

Runs = Mapping[Draw, RunFolder]
NOISY_KINDS = ("own", "shared", "unseen")
"""The worst site changes with the noise, so its score has no such error."""


@dataclass
class Pairing:
    """`runs` holds each method's."""

    metric: str
    runs: Mapping[str, Runs]
    _read: dict[tuple[str, str, Draw], dict[str, Tested | None]] = field(default_factory=dict)

    def error(self, kind: str, method: str, rival: str = "", hold_out: str = "") -> float | None:
        """The standard error of the mean over sites, in all runs or those of one `hold_out`."""
        errors = self.by_client(kind, method, rival, hold_out)
        return math.hypot(*errors.values()) / len(errors) if errors else None

    def by_client(
        self, kind: str, method: str, rival: str = "", hold_out: str = ""
    ) -> dict[str, float]:
        """Of the method's score, or of its lead on a `rival`. Empty if some records are absent."""
        pairs = defaultdict(list)
        draws = self.runs.get(method, {}).keys() & self.runs.get(rival or method, {}).keys()
        for draw in sorted(d for d in draws if hold_out in ("", d[1]) and kind in NOISY_KINDS):
            for client, ours in self._tested(kind, method, draw).items():
                nothing = ours and replace(ours, influences=0 * ours.influences)
                theirs = self._tested(kind, rival, draw).get(client) if rival else nothing
                if not (ours and theirs and len(ours.labels) == len(theirs.labels)):
                    return {}
                if len(ours.labels):
                    pairs[client].append((ours, theirs))
        return {client: standard_error(self.metric, each) for client, each in pairs.items()}

    def _tested(self, kind: str, method: str, draw: Draw) -> dict[str, Tested | None]:
        if (kind, method, draw) not in self._read:
            folder, model = self.runs[method][draw], "own" if kind == "own" else "shared"
            is_held_out = kind == "unseen"
            names = (
                folder.read_config()["hold_out"]
                if is_held_out
                else folder.read_manifest()["clients"]
            )
            self._read[kind, method, draw] = {
                n: read_tested(folder.client(n), model) for n in names
            }
        return self._read[kind, method, draw]
