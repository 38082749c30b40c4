"""A run's scores as events, for TensorBoard, MLflow, Weights & Biases or a user's function."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from unskew.config.base import one_or_many
from unskew.config.layers import Values
from unskew.errors import InputError, UnskewWarning
from unskew.metrics import mean_of_defined
from unskew.runs.folder import RunFolder, safe_name
from unskew.tasks import TASKS
from unskew.text import suggest

Event = dict[str, Any]
Scores = Mapping[str, Mapping[str, Any]]
Listener = Callable[[Event], object]
Track = str | Listener | Sequence[str | Listener] | None
Opener = Callable[[RunFolder, Event, Values], AbstractContextManager[Listener]]


class Tracker:
    """Is called with a round, a site or None for the federation, and some scores."""

    def __init__(self, track: Track, label: str | None = None, setting: str = "") -> None:
        """`label` and `setting` are the run's row and its point of the grid in a comparison."""
        self.targets, self.label, self.setting = check_track(track), label, setting
        self._listeners: list[Listener] = []
        self._run: Event = {}

    @contextmanager
    def opened(self, folder: RunFolder) -> Iterator[None]:
        values = folder.read_config() if self.targets else {}
        self._run = {
            "method": self.label or values.get("method"),
            "seed": values.get("seed"),
            "setting": self.setting,
            "hold_out": ";".join(values.get("hold_out", ())),
            "run": str(folder.home.path),
        }
        with ExitStack() as stack:
            self._listeners = [each for each in self.targets if callable(each)]
            for name in (each for each in self.targets if isinstance(each, str)):
                try:
                    log = stack.enter_context(TRACKERS[name](folder, self._run, values))
                except Exception as error:  # each library has errors of its own
                    raise InputError(f"Cannot start tracking with {name}: {error}") from error
                self._listeners.append(_never_failing(name, log))
            yield

    def __call__(self, round: int, client: str | None, scores: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
        for listener in self._listeners if numbers else ():
            listener(self._run | {"round": round, "client": client, "scores": dict(numbers)})

    def tested(self, round: int, own: Scores, unseen: Scores, task: str) -> None:
        for kind, by_client in {"test": own, "unseen": unseen}.items():
            names = {f"{kind}/{metric}": metric for metric in TASKS[task].shown}
            rows = {c: {name: s[m] for name, m in names.items()} for c, s in by_client.items()}
            for client, scores in rows.items():
                self(round, client, scores)
            self(round, None, {n: mean_of_defined(row[n] for row in rows.values()) for n in names})


def check_track(track: Track) -> list[str | Listener]:
    targets = one_or_many(track or [])
    for name in (each for each in targets if not callable(each)):
        if not isinstance(name, str) or name not in TRACKERS:
            hint = suggest(str(name), TRACKERS)
            raise InputError(f"Unknown tracker {name!r}.{hint} Use {', '.join(TRACKERS)}.")
        if find_spec(name) is None:
            raise InputError(f"Tracking with {name} needs: pip install 'unskew[{name}]'")
    return list(targets)


def _never_failing(name: str, log: Listener) -> Listener:
    """Training must outlast a tracker's server."""
    is_broken = False

    def listen(event: Event) -> None:
        nonlocal is_broken
        try:
            if not is_broken:
                log(event)
        except Exception as error:
            is_broken = True
            message = f"Tracking with {name} stopped, which does not affect the training: {error}"
            warnings.warn(message, UnskewWarning, stacklevel=1)

    return listen


def _series(event: Event) -> dict[str, float]:
    """In the characters that all three trackers allow."""
    prefix = "" if event["client"] is None else f"clients/{safe_name(event['client'])}/"
    return {(prefix + name).replace("+", "."): value for name, value in event["scores"].items()}


def _title(run: Event) -> str:
    parts = [run["method"], run["setting"], run["hold_out"] and f"without {run['hold_out']}"]
    return ", ".join([*filter(None, parts), f"seed {run['seed']}"])


@contextmanager
def _tensorboard(folder: RunFolder, run: Event, settings: Values) -> Iterator[Listener]:
    from torch.utils.tensorboard import SummaryWriter

    def log(event: Event) -> None:
        for name, value in _series(event).items():
            writer.add_scalar(name, value, event["round"])

    with SummaryWriter(str(folder.events), flush_secs=5) as writer:
        writer.add_text("run", _title(run))
        yield log


@contextmanager
def _mlflow(folder: RunFolder, run: Event, settings: Values) -> Iterator[Listener]:
    import mlflow

    with mlflow.start_run(run_name=_title(run), tags=run, nested=bool(mlflow.active_run())):
        mlflow.log_params(settings)
        yield lambda event: mlflow.log_metrics(_series(event), step=event["round"])


@contextmanager
def _wandb(folder: RunFolder, run: Event, settings: Values) -> Iterator[Listener]:
    import wandb

    about = {"name": _title(run), "group": run["method"], "config": settings | run}
    with wandb.init(**about, reinit="create_new") as logged:
        logged.define_metric("*", step_metric="round")
        yield lambda event: logged.log(_series(event) | {"round": event["round"]})


TRACKERS: dict[str, Opener] = {"tensorboard": _tensorboard, "mlflow": _mlflow, "wandb": _wandb}
