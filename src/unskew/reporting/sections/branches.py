"""What each branch learned, beside the features of methods that have only one."""

import numpy as np

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.sections.errors import describe_sample
from unskew.reporting.stored import Json, Methods, ReportedRun
from unskew.reporting.wording import amount, percent

MOST_HEAT_MAPS = 6
BRANCH_COLOURS = {"invariant": charts.PALETTE[0], "specific": charts.PALETTE[3]}


def topics(numbers: Json, methods: Methods) -> list[Topic]:
    probed = {label: method for label, method in numbers["methods"].items() if method["branches"]}
    if not probed:
        return []
    # Figures have room for one method of two branches and one of a single branch.
    paired = [label for label, method in probed.items() if method["pair"]]
    single = [label for label in probed if label not in paired]
    featured = [
        usual if usual in labels else labels[0]
        for labels, usual in ((paired, "dfl"), (single, "fedavg"))
        if labels
    ]
    runs = {n: next(run for run in methods[n] if "sample" in run.diagnostics) for n in featured}
    return [
        _probes(numbers, {label: probed[label] for label in [*paired, *single]}, featured),
        _pairs({label: probed[label]["pair"] for label in paired}),
        _embeddings(numbers, runs),
        _heat_maps(numbers["classes"], runs),
    ]


def notes(numbers: Json) -> list[str]:
    """Why a method that was trained has no part in the section."""
    return [
        f"The features of {label} were not probed. {method['not_probed']}"
        for label, method in numbers["methods"].items()
        if method["not_probed"] and method["rounds"]["done"]
    ]


def _name(label: str, branch: str) -> str:
    return label if branch == "features" else f"{label} {branch}"


def _target_names(numbers: Json) -> dict[str, str]:
    attribute = (numbers["data"] or {}).get("attribute") or "attribute"
    return {"label": "label", "attribute": attribute, "client": "site"}


def _probes(numbers: Json, probed: dict[str, Json], featured: list[str]) -> Topic:
    branches = {_name(n, b): each for n, m in probed.items() for b, each in m["branches"].items()}
    colours = {
        _name(label, branch): BRANCH_COLOURS.get(branch, charts.PALETTE[1])
        for label in featured
        for branch in probed[label]["branches"]
    }
    targets = {
        target: name
        for target, name in _target_names(numbers).items()
        if all(target in branch["probes"] for branch in branches.values())
    }

    def values(branch: str, key: str) -> list[float]:
        return [100 * branches[branch]["probes"][target][key] for target in targets]

    def figure(title: str, key: str, axis: str, chance: list[float]) -> Figure:
        series = {branch: values(branch, key) for branch in colours}
        return Figure(title, charts.bars(list(targets.values()), series, colours, axis, chance))

    chance = values(next(iter(colours)), "chance")
    figures = [
        figure("What a fresh probe can read", "accuracy", "Balanced accuracy (%)", chance),
        figure("What takes up the room", "variance", "Share of the variance (%)", []),
    ] * bool(targets)
    if all(branches[branch]["others"] is not None for branch in colours):
        series = {b: [100 * branches[b][key] for key in ("own", "others")] for b in colours}
        groups = ["own site's data", "other sites' data"]
        draw = charts.bars(groups, series, colours, "Accuracy (%)")
        figures.append(Figure("What each head makes of it", draw))

    columns = {"features of": list(branches)}
    for key, heading in {"accuracy": "probe", "variance": "variance"}.items():
        for target, name in targets.items():
            probes = (branch["probes"][target] for branch in branches.values())
            columns[f"{heading}: {name}"] = [percent(probe[key]) for probe in probes]
    columns |= {
        "head: own data": [percent(branch["own"]) for branch in branches.values()],
        "head: others' data": [percent(branch["others"]) for branch in branches.values()],
        "effective dimensions": [amount(branch["dimensions"], 1) for branch in branches.values()],
    }
    levels = [f"{name} {level:.1f}%" for name, level in zip(targets.values(), chance, strict=True)]
    note = f"Chance for a probe: {', '.join(levels)}." if levels else ""
    if short := [label for label, m in probed.items() if m["finished"] < m["planned"]]:
        note += f" Some runs of {', '.join(short)} are lacking."
    text = (
        "One site's extractor at a time is applied to the same "
        f"{describe_sample(probed[featured[0]]['sample'], numbers)}. A linear probe finds even a "
        "faint trace; the share of variance says how much of the features it is. For all but the "
        "label, class means are taken out first."
    )
    if probed[featured[0]]["pair"] and "attribute" in targets:
        text = f"{_reading(probed[featured[0]]['branches'], targets['attribute'])} {text}"
    return Topic("What the features hold", text, figures, [Table.of("Probes (%)", columns, note)])


def _reading(branches: Json, attribute: str) -> str:
    invariant, specific = (branches[name]["probes"]["attribute"] for name in BRANCH_COLOURS)
    return (
        f"The {attribute} takes up {specific['variance']:.0%} of the specific branch and "
        f"{invariant['variance']:.0%} of the invariant one, from which a probe reads it "
        f"{invariant['accuracy']:.0%} of the time (chance is {invariant['chance']:.0%})."
    )


def _pairs(pairs: dict[str, Json]) -> Topic:
    accuracies = {
        "invariant alone": "invariant",
        "both": "both",
        "with a peer's specific extractor": "swapped",
        "both, on training data": "both_on_training",
    }
    plain = {"specific weight in use": "specific_weight", "dependence": "dependence"}
    columns = {
        "method": list(pairs),
        **{name: [percent(p[key]) for p in pairs.values()] for name, key in accuracies.items()},
        **{name: [amount(p[key], 2) for p in pairs.values()] for name, key in plain.items()},
    }
    note = (
        "On each site's own data, with the specific branch at full weight. Dependence is linear "
        "CKA between the branches given the class: 0 for independent features, 1 for the same."
    )
    tables = [Table.of("Accuracy of the branches (%)", columns, note)] if pairs else []
    return Topic("The two branches together", tables=tables)


def _embeddings(numbers: Json, runs: dict[str, ReportedRun]) -> Topic:
    figures = []
    for target, heading in (_target_names(numbers) | {"label": "class"}).items():
        for label, run in runs.items():
            names = {"label": numbers["classes"], "client": run.diagnostics["sample"]["clients"]}
            for branch, centres in run.diagnostics["embedding"].items():
                groups = [
                    charts.Cloud(
                        names[target][centre["group"]] if target in names else str(centre["group"]),
                        charts.nth_colour(centre["group"]),
                        centre["mean"],
                        centre["deviation"],
                        _points(run, branch, target, centre["group"]),
                    )
                    for centre in centres.get(target, [])
                ]
                if len(groups) > 1:
                    title = f"{_name(label, branch)}, by {heading}"
                    figures.append(Figure(title, charts.clouds(groups), 3))
    text = (
        "The first two principal components of one site's extractor, for the first seed. Large "
        "dots are the centres of groups."
    )
    if not all(run.examples for run in runs.values()):
        text += " Single examples are private, so an ellipse of one deviation stands for them."
    return Topic("The features in a plane", text, figures)


def _points(run: ReportedRun, branch: str, target: str, group: int) -> np.ndarray:
    parts = [e[f"points/{branch}"][e[f"groups/{target}"] == group] for e in run.examples.values()]
    return np.concatenate([np.empty((0, 2)), *parts])


def _heat_maps(classes: list[str], runs: dict[str, ReportedRun]) -> Topic:
    figures = []
    for label, run in runs.items():
        branches = list(run.diagnostics["branches"])
        needed = {"images", *(f"heat/{branch}" for branch in branches)}
        if shown := [e for e in run.examples.values() if needed <= set(e)][:MOST_HEAT_MAPS]:
            rows = {"image": [each["images"][0] for each in shown]}
            for branch in branches:
                rows[branch] = [charts.heated(e["images"][0], e[f"heat/{branch}"]) for e in shown]
            columns = [classes[each["groups/label"][0]] for each in shown]
            figures.append(Figure(label, charts.pictures(rows, columns), 0.3 + 0.56 * len(rows)))
    text = (
        "Grad-CAM: bright regions speak for the true class, named below. Each image is from a "
        "different site, under that site's model. Every map is scaled to its own peak."
    )
    return Topic("Where the evidence lies", text, figures)
