"""`--preset tuned` against `quick` and against its rivals, at its own sites and at a new one.

    python benchmarks/tuned.py DATA_FOLDER [--only own/pacs/0 new/ham10000 ...] [--table]

DATA_FOLDER holds pacs/, blood-cells/ and ham10000/manifest.csv. A hash of each image's group puts
three tenths of PACS and of HAM10000 aside, which had no part in the design. `own` trains on the
rest and is tested on those. `new` uses only those, and holds out each site in turn.

Each run adds its rows to results/tuned.csv, with a bit for each test image, and is not made again.
Several copies of the script can therefore share the work.
"""

import argparse
import csv
import hashlib
import os
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout

import unskew
from unskew.analysis.summary import estimate, with_test_noise
from unskew.data.unlabelled import read_unlabelled
from unskew.inputs import InputSpec
from unskew.metrics.uncertainty import Tested, class_influences, standard_error
from unskew.reporting.wording import with_interval
from unskew.runs.folder import RunFolder

RESULTS = Path(__file__).parent / "results" / "tuned.csv"
COLUMNS = ["protocol", "data", "seed", "run", "model", "site", "score", "seconds", "right"]
SETS = {"own": ("pacs", "ham10000", "blood-cells"), "new": ("pacs", "ham10000")}
SEEDS = 3
MOST = {"train": 800, "test": 500, "new": 600}
"""Images of a site. Those that train include the validation share."""
TUNED = {"preset": "tuned"}
RUNS = {
    "quick": {"preset": "quick"},
    "dfl": TUNED,
    "no transfer": TUNED | {"methods": {"dfl": {"transfer": 0}}},
    "local": TUNED | {"method": "local"},
    "fedbn": TUNED | {"method": "fedbn"},
    "fedavg-ft": TUNED | {"method": "fedavg-ft", "methods": {"fedavg-ft": {"personal_rounds": 2}}},
}
FEDAVG = {"no transfer, invariant alone": "fedavg", "no transfer, shared": "fedavg, shared"}
"""Without transfer the invariant branch is FedAvg's model, as one of the tests asserts. Only the
choice among its heads may differ, since validation also weighs the specific branch."""


@cache
def images(root: Path, data: str) -> pd.DataFrame:
    """In the order of their groups' hashes."""
    if (manifest := root / data / "manifest.csv").exists():
        rows = pd.read_csv(manifest)
    else:
        paths = [path.relative_to(root / data) for path in sorted(root.glob(f"{data}/*/*/*"))]
        rows = pd.DataFrame([(p.as_posix(), *p.parts[:2], p.as_posix()) for p in paths])
        rows.columns = ["path", "client", "label", "group"]
    hashes = [int(hashlib.sha256(group.encode()).hexdigest(), 16) for group in rows["group"]]
    rows["split"] = ["test" if each % 10 < 3 else "train" for each in hashes]
    rows["path"] = [str(root / data / path) for path in rows["path"]]
    return rows.iloc[sorted(range(len(rows)), key=hashes.__getitem__)]


def chosen(root: Path, protocol: str, data: str) -> pd.DataFrame:
    rows = images(root, data)
    if protocol == "new":
        return rows[rows["split"] == "test"].groupby("client").head(MOST["new"])
    return rows[rows.groupby(["client", "split"]).cumcount() < rows["split"].map(MOST)]


def tested(root: Path, protocol: str, data: str, site: str) -> pd.DataFrame:
    return chosen(root, protocol, data).query("client == @site and split == 'test'")


@torch.no_grad()
def own_answers(run: unskew.Run, site: str, paths: list[str]) -> dict[str, np.ndarray]:
    answers = {"": [row["label"] for row in unskew.predict(run, paths, client=site)]}
    if run.results["method"] in ("dfl", "dfl-linear"):
        answers[", shared"] = [row["label"] for row in unskew.predict(run, paths)]
    if run.results["method"] == "dfl":
        spec = InputSpec.in_manifest(RunFolder(run.path).read_manifest())
        x = torch.from_numpy(read_unlabelled(paths, spec, False)[0].inputs()).movedim(-1, 1) / 255
        model = run.model(site)
        logits = torch.cat([model.head(model.extractor(part)) for part in x.split(32)])
        answers[", invariant alone"] = np.take(run.classes, logits.argmax(1))
    return answers


def new_answers(run: unskew.Run, paths: list[str]) -> dict[str, list[str]]:
    joined = unskew.adapt(run, paths, client="new", out=f"{run.path}-new", diagnostics=False)
    return {
        ", shared": [row["label"] for row in unskew.predict(run, paths)],
        ", centred": [row["label"] for row in unskew.predict(joined, paths, client="new")],
    }


def measure(root: Path, protocol: str, data: str, seed: int, name: str, held: str) -> list[list]:
    rows, began = chosen(root, protocol, data), time.process_time()
    sites = [held] if held else sorted(set(rows["client"]))
    rows = rows[rows["client"] != held if held else rows["split"] == "train"].assign(split="train")
    settings = RUNS[name] | {"seed": seed, "split_seed": seed, "workers": 1, "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNSKEW_CACHE"] = f"{folder}/cache"  # or each run would leave its images behind
        rows.to_csv(manifest := f"{folder}/manifest.csv", index=False)
        run = unskew.train(manifest, out=f"{folder}/run", diagnostics=False, **settings)
        seconds, found = round(time.process_time() - began), []
        for site in sites:
            test = tested(root, protocol, data, site)
            paths = list(test["path"])
            answers = new_answers(run, paths) if held else own_answers(run, site, paths)
            for part, labels in answers.items():
                right = test["label"] == labels
                score, bits = right.groupby(test["label"]).mean().mean(), np.packbits(right)
                model = FEDAVG.get(name + part, name + part)
                facts = [model, site, round(score, 4), seconds, bits.tobytes().hex()]
                found.append([protocol, data, seed, name, *facts])
    return found


def jobs(root: Path) -> Iterator[tuple[str, str, int, str, str]]:
    for seed, protocol in product(range(SEEDS), SETS):
        for data in SETS[protocol]:
            sites = sorted(set(images(root, data)["client"])) if protocol == "new" else [""]
            names = ["quick", "dfl", "no transfer"] if protocol == "new" else RUNS
            yield from ((protocol, data, seed, name, site) for site, name in product(sites, names))


def stored() -> pd.DataFrame:
    return (
        pd.read_csv(RESULTS, dtype={"right": str})
        if RESULTS.exists()
        else pd.DataFrame(columns=COLUMNS)
    )


def run_the_rest(root: Path, only: list[str]) -> None:
    for job in jobs(root):
        if not "/".join(map(str, job)).startswith(tuple(only or [""])):
            continue
        try:
            lock = FileLock(
                Path(tempfile.gettempdir()) / "-".join(map(str, job)), timeout=0
            ).acquire()
        except Timeout:
            continue
        with lock:
            done = stored()[[*COLUMNS[:4], "site"]].itertuples(index=False)
            if not any(each[:4] == job[:4] and job[4] in ("", each[4]) for each in done):
                rows, is_new = measure(root, *job), not RESULTS.exists()
                with RESULTS.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerows([COLUMNS] * is_new + rows)
                print(*job, flush=True)


def lead(root: Path, rows: pd.DataFrame, model: str, rival: str = "") -> str:
    """The mean over data sets, sites and the seeds that both have, with its 95% interval."""
    by_seed, pairs = defaultdict(list), defaultdict(list)
    for (protocol, data, site, seed), both in rows.groupby(["protocol", "data", "site", "seed"]):
        found = both.set_index("model")
        if {model, rival or model} <= {*found.index}:
            test = tested(root, protocol, data, site)
            labels, groups = (pd.factorize(test[column])[0] for column in ("label", "group"))
            sides = []
            for name, sign in ((model, 1), (rival or model, bool(rival))):
                right = np.unpackbits(np.frombuffer(bytes.fromhex(found["right"][name]), np.uint8))
                said = np.where(right[: len(labels)], labels, -1)
                sides.append(
                    Tested(labels, groups, sign * class_influences("", None, said, labels))
                )
            pairs[data, site].append(tuple(sides))
            difference = found["score"][model] - (found["score"][rival] if rival else 0)
            by_seed[seed].append((data, site, difference))
    whole = [each for each in by_seed.values() if len(each) == len(pairs)]
    if not whole:
        return ""
    sites = pd.Series([data for data, _ in pairs]).value_counts()
    weight = {data: 1 / sites[data] / len(sites) for data in sites.index}
    error = np.linalg.norm([weight[d] * standard_error("", each) for (d, _), each in pairs.items()])
    means = [sum(weight[data] * value for data, _, value in each) for each in whole]
    shown = with_interval(with_test_noise(estimate(means), error), False, "+" * bool(rival))
    return shown + f" ({len(whole)} seeds)" * (len(whole) < SEEDS)


def print_tables(root: Path) -> None:
    for protocol, rows in stored().groupby("protocol"):
        columns = dict(list(rows.groupby("data", sort=False)))
        columns |= dict(list(rows.groupby("site"))) if protocol == "new" else {"all": rows}
        ours = "dfl" if protocol == "own" else "dfl, shared"
        print(f"\n| {protocol} | {' | '.join(columns)} |")
        for rival in ("", *rows["model"].unique()):
            for model in [ours] if rival else rows["model"].unique():
                if model != rival:
                    cells = [lead(root, each, model, rival) for each in columns.values()]
                    print(f"| {f'lead on {rival}' if rival else model} | {' | '.join(cells)} |")
        if protocol == "own":
            cells = [lead(root, each, "fedavg", "local") for each in columns.values()]
            print(f"| lead of fedavg on local | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="PROTOCOL/DATA/SEED, or its start")
    parser.add_argument("--table", action="store_true", help="print what there is, and run nothing")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    torch.set_num_threads(1)
    if not arguments.table:
        run_the_rest(arguments.root.resolve(), arguments.only)
    print_tables(arguments.root.resolve())


if __name__ == "__main__":
    main()
