"""All that is known of formats 1 and 2. What they stored is brought to format 3 as it is read.

Reading rewrites nothing, so a folder that cannot be written to opens too.
"""

import re
from collections import namedtuple
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from unskew.config.layers import Values
from unskew.inputs.spec import Feature
from unskew.methods import METHODS
from unskew.metrics import Cells
from unskew.runs.score_warnings import weak_spots
from unskew.tensors import Tensors

FORMAT = 3

_INPUT: Values = {
    "scales": [],
    "columns": [],
    "window": None,
    "task": "classification",
    "table": [],
    "target": None,
}
_ALWAYS_IN_FORMAT_1 = (
    *("validation_share", "test_share", "split_seed", "skip_unreadable", "method", "backbone"),
    *("width", "freeze", "rounds", "local_epochs", "batch_size", "optimizer", "lr", "momentum"),
    *("weight_decay", "schedule", "class_weights", "augment", "restyle", "reestimate", "metric"),
    *("select", "evaluate_every", "hold_out", "seed", "executor", "precision", "methods"),
)
_LATER_OPTIONS: Values = {"peer_blend": 0, "server_momentum": 0}
_CLOSED_FORMS = ("dfl-linear", "local-linear")
_ADDED_OPTIONS: dict[str, Values] = {
    **{name: {"curves": False} for name in _CLOSED_FORMS},
    "dfl": {"server_momentum": 0},
}
"""By method, the values under which it does what it did before it had these options."""


def manifest(stored: Values) -> Values:
    """The content of run.json."""
    if stored["format"] == FORMAT:
        return stored
    spec, data = _INPUT | stored["input"], dict(stored["data"])
    kind = "tables" if spec["table"] else "images" if len(spec["shape"]) == 3 else "vectors"
    spec |= {"kind": kind, "plain_reading": spec.pop("edition", 1) == 1}
    if deployment := data.get("deployment"):
        terms = deployment["terms"] | {"settings": stored_settings(deployment["terms"]["settings"])}
        data["deployment"] = deployment | {"terms": terms}
    return stored | {
        "format": FORMAT,
        "migrated_from": stored["format"],
        "input": spec,
        "data": data,
    }


def stored_settings(values: Values) -> Values:
    """Of a run or a study. Format 1 named no task, and `edition = 1` stood for its rules."""
    is_first = values.get("edition", 2 if "task" in values else 1) == 1
    values = given_settings({"task": "classification"} | values, is_first)
    values = _with_closed_form(values, is_first)
    name, tables = values.get("method"), values.get("methods", {})
    if name in _ADDED_OPTIONS and isinstance(tables.get(name), dict):
        tables = tables | {name: _ADDED_OPTIONS[name] | tables[name]}
        values |= {"methods": tables}
    if not (is_first and name in METHODS and isinstance(tables.get(name), dict)):
        return values
    known = METHODS[name].Options.model_fields
    table = {key: value for key, value in _LATER_OPTIONS.items() if key in known} | tables[name]
    table |= {"follow_authors": False} if "follow_authors" in known else {}
    return values | {"methods": tables | {name: table}}


def _with_closed_form(values: Values, is_first: bool) -> Values:
    """It was an option of DFL's for a frozen backbone, and `dfl-linear` alone tuned from it."""
    name, tables = values.get("method"), values.get("methods", {})
    if "closed_form" in values or not isinstance(tables, dict):
        return values
    had_it = name in ("dfl", "dfl-alternating")
    if isinstance(table := tables.get(name), dict) and str(name).startswith("dfl"):
        had_it = table.get("closed_form", had_it)
        table = {key: value for key, value in table.items() if key != "closed_form"}
        values = values | {"methods": tables | {name: table}}
    if values.get("unfreeze") or values.get("lora"):
        return values | {"closed_form": name in _CLOSED_FORMS}
    if values.get("freeze") and not (name in _CLOSED_FORMS or values.get("epsilon")):
        return values | {"closed_form": had_it and not is_first}
    return values


def weights(stored: Tensors, names: Tensors) -> Tensors:
    """Of a network that holds `names`. `dfl-linear` tuned under three heads, and a switch."""
    if "is_tuned" not in stored:
        return stored
    head = {
        f"head.{part}": stored[f"head.{part}"] + stored[f"specific.head.{part}"]
        if stored["is_tuned"]
        else stored[f"untuned.head.{part}"]
        for part in ("weight", "bias")
    }
    return {name: (stored | head).get(name, 0 * value) for name, value in names.items()}


def given_settings(values: Mapping[str, Any], is_first: bool = False) -> Values:
    """Of a user, who may have copied an old run's. In format 1, `dfl` was `dfl-alternating`."""
    values = {key: value for key, value in values.items() if key != "edition"}
    match values:
        case {"method": "dfl", "methods": {"dfl": dict(table), **others}}:
            name = true_method("dfl", table, is_first)
            return values | {"method": name, "methods": others | {name: table}}
    return values


def true_method(name: Any, options: Collection[str], is_first: bool = False) -> Any:
    old, new = (METHODS[each].Options.model_fields.keys() for each in ("dfl-alternating", "dfl"))
    return "dfl-alternating" if name == "dfl" and (is_first or (old - new) & {*options}) else name


def lacking_in_format_1(values: Values) -> str | None:
    """It had no checksum, so only a missing setting shows that its config.toml was cut short."""
    lacking = [key for key in _ALWAYS_IN_FORMAT_1 if key not in values]
    if not lacking and (name := (migrated := stored_settings(values))["method"]) in METHODS:
        fields, table = METHODS[name].Options.model_fields, migrated["methods"].get(name, {})
        lacking = [key for key in fields if key not in table and fields[key].default is not None]
    return lacking[0] if lacking else None


def best_scores(record: Values, clients: Iterable[str]) -> dict[str, Any]:
    """Of a checkpoint's best round. Format 1 kept only the means, in that round's record."""
    means = {"metric": record["validation"], "loss": record["validation_loss"]}
    return dict.fromkeys(clients, means)


def results(stored: Values, members: Sequence[str], confusions: Mapping[str, Cells]) -> Values:
    """The content of results.json."""
    return stored if "left_out" in stored else stored | weak_spots(stored, members, confusions)


def diagnostics(stored: Values) -> Values:
    """The content of diagnostics.json. Format 1 probed on test data, and did not say so."""
    if "sample" not in stored or "split" in stored["sample"]:
        return stored
    return stored | {"sample": stored["sample"] | {"split": "test"}}


def class_counts(diagnostics: Values) -> dict[str, list[int]]:
    """Format 1 held them in diagnostics.json, and not in the sites' folders."""
    return dict(diagnostics.get("data", {}).get("class_counts", {}))


def comparison(stored: Values) -> Values:
    """The content of comparison.json."""
    return {"planned": [], "methods": {}, "diverged": []} | stored


def reproduction(stored: Values) -> Values:
    """The content of reproduction.json, whose benchmarks may each be of another format."""
    benchmarks = {
        name: {**found, "data": found.get("data", ""), "tables": [*map(_table, found["tables"])]}
        for name, found in stored["benchmarks"].items()
    }
    return {"note": ""} | stored | {"benchmarks": benchmarks}


def _table(table: Values) -> Values:
    """Format 1 wrote a deviation after ±, and said so in the title."""
    if "±" not in table["title"]:
        return table
    rows = [[re.sub(r"\s*±\s*([\w.]+)", r" (\1)", cell) for cell in row] for row in table["rows"]]
    title = table["title"].replace("mean ± deviation", "deviation in brackets")
    return table | {"title": title, "rows": rows}


# A ledger knows a study and a request by their hashes. They stay spelt as in format 2, or a site
# would pay for the same study again.


_Feature = namedtuple("Feature", Feature._fields[:7])  # type: ignore[misc]


def settings_in_ledgers(settings: Values) -> list[tuple[str, Any]]:
    tables = {
        name: {key: value for key, value in table.items() if key != "curves"}
        for name, table in settings["methods"].items()
    }
    return sorted((settings | {"edition": 2, "methods": tables}).items())


def input_in_ledgers(spec: Values) -> Values:
    first = {key: spec[key] for key in ("shape", "interpolation")}
    table = tuple(_Feature(*each[:7]) if not each[7] else each for each in spec["table"])
    return first | {"edition": 2} | {key: spec[key] for key in _INPUT} | {"table": table}
