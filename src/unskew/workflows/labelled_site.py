"""What a site with labels makes of a finished run: it solves, trains, or keeps the shared model."""

import math
from dataclasses import replace

import numpy as np

from unskew.config.layers import Values
from unskew.config.settings import Settings
from unskew.data import Client, Examples, Federation, group_numbers
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import PERSONALISE, Request
from unskew.engine.stages.selection import FEWEST_EXAMPLES, choose
from unskew.errors import InputError
from unskew.heads.discriminants import LACKING
from unskew.names import warn
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.progress import log
from unskew.randomness import generator
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import InitialModel, RunConfig
from unskew.runs.trained import StoredRun
from unskew.tasks import TASKS
from unskew.text import some
from unskew.workflows import leaks
from unskew.workflows.lifecycle import restore_initial_model
from unskew.workflows.other_sites import state_without

SPLIT_FROM = 200
SPLIT_FROM_PER_CLASS = 30
"""With fewer labelled examples than either, none is set aside for validation or testing."""
TRAINING = frozenset({"rounds", "local_epochs", "local_steps", "batch_size", "lr"})
"""Whoever sets one of these has asked for training."""
RANKINGS = ("auroc", "average-precision")
"""They do not notice an offset of all outputs, which ruins the decisions. The loss does."""
NOISE = 0.5
"""Of a score on one example. On n examples it is smaller by the root of n."""


def join_labelled(
    federation: Federation,
    given: Values,
    is_stranger: bool,
    origin: StoredRun,
    folder: RunFolder,
    run_config: RunConfig,
    client: str,
) -> tuple[Values, Values]:
    """One site solves what it can in closed form, trains alone, and is validated and tested.

    `given` holds the settings that the user gave.
    """
    settings, site = run_config.settings, federation.clients[client]
    leaks.record(folder, federation.clients)  # the origin's records stay with the origin
    initial_model = restore_initial_model(folder, run_config)
    as_read = federation
    if initial_model.embedder is not None:
        federation = embed(federation, initial_model.embedder, Hardware.for_trunk(settings))
    method, shared, pooled = initial_model.method, *state_without(as_read, origin, initial_model)
    method.personal_rounds = settings.rounds if method.personal_phases() else 0
    asked = sorted(given.keys() & TRAINING)
    if asked and not method.personal_rounds:
        warn(f"The site's model is solved and not trained, so {asked[0]} has no effect.")
    may_forget = bool(method.personal_rounds) and _may_forget(origin, site)
    if may_forget and not pooled and len(set(site.train.labels)) == 1:
        raise InputError(
            "All these examples have one class, so training on them would only do harm. Add "
            "examples of another class, or pass --unlabelled."
        )
    request = Request(client, PERSONALISE, tensors=shared)
    is_unchecked = method.personal_rounds and not pooled and len(site.validation) < FEWEST_EXAMPLES
    unchanged = settings.model_copy(update={"reestimate": False})
    may_keep = is_unchecked and is_stranger and not asked and not given.get("reestimate")
    is_kept = may_keep and _suits(origin, initial_model, federation, unchanged, folder, request)
    if is_kept:
        method.personal_rounds, settings = 0, unchanged

    lift = None if is_kept else _absent_lift(origin, site, settings, bool(pooled))
    runtime = ClientRuntime(
        initial_model, federation, settings, folder, as_read=as_read, absent_lift=lift
    )
    runtime.trainer.spares_absent_classes = may_forget and not is_kept
    for step in runtime.stages.for_newcomers():
        message = step.send(shared | pooled, client, generator(settings.seed, step.name))
        runtime.handle([Request(client, step.name, tensors=message)])
    if method.personal_rounds:
        log.info("Training %s for %d rounds", client, method.personal_rounds)
    (trained,) = runtime.handle([request])

    facts = {"validation": None, "validation_loss": None, "steps": trained.values["steps"]}
    # The federation's number of personal rounds is not borrowed: its sites had trained already.
    # A closed form needs no training, so there it is kept only if validation speaks for it.
    unvalidated = method.personal_rounds, 0 if is_kept else origin.results["choice"]["candidate"]
    rounds, candidate = (0, method.solved_candidate) if pooled else unvalidated
    validation = trained.values.get("validation")
    if validation and validation["count"] >= FEWEST_EXAMPLES and None not in validation["metric"]:
        choice = choose({client: validation}, method.doubts())
        rounds, candidate = choice.unpack(client, method.personal_rounds).values()
        facts |= {"validation": choice.metric, "validation_loss": choice.loss}
    (tested,) = runtime.handle([request.final(rounds, candidate, shared=shared)])
    chosen = {"personal_rounds": rounds, "candidate": candidate}
    return tested.values["test"] | chosen | ({"kept_shared": True} if is_kept else {}), facts


def _suits(
    origin: StoredRun,
    initial_model: InitialModel,
    federation: Federation,
    settings: Settings,
    folder: RunFolder,
    request: Request,
) -> bool:
    """Whether the untrained model scores on the site's labels as the run's models did on theirs.

    Training on so few could then only do harm, and no validation would notice.
    """
    site, usual = federation.clients[request.client], origin.results
    is_comparable = usual["validation"] is not None and usual["metric"] == settings.metric
    if not is_comparable or origin.spec.has_masks or not origin.has_shared_model():
        return False
    examples = _without_stragglers(site.train)
    tried = replace(federation, clients={request.client: replace(site, validation=examples)})
    found = ClientRuntime(initial_model, tried, settings, folder).validate(request).values
    score, loss = (found["validation"][key][0] for key in ("metric", "loss"))
    groups = group_numbers(examples)
    count = float(len(np.unique(groups)))
    if settings.class_weights == "balanced":  # the rarest classes then decide the noise
        sizes = np.unique(np.unique([examples.labels, groups], axis=1)[0], return_counts=True)[1]
        count = len(sizes) ** 2 / (1 / sizes).sum()
    noise = NOISE / count**0.5
    if settings.metric in RANKINGS and loss - noise > usual["validation_loss"]:
        return False
    return score is not None and bool(score + noise >= usual["validation"])


def _without_stragglers(examples: Examples) -> Examples:
    """A class of a row or two beside large ones would make the score too noisy to tell anything."""
    sizes = np.bincount(examples.labels)
    counts = sizes >= min(FEWEST_PATIENTS, np.sort(sizes)[-2:][0] / FEWEST_PATIENTS)
    return examples.take(np.flatnonzero(counts[examples.labels]))


def _may_forget(origin: StoredRun, site: Client) -> bool:
    """The shared model knows all classes, and a few examples cannot show that one never occurs."""
    is_few = sum(map(len, site.splits().values())) < plenty(origin)
    return is_few and TASKS[origin.spec.task].is_single_label and origin.has_shared_model()


def _absent_lift(
    origin: StoredRun, site: Client, settings: Settings, is_solved: bool
) -> float | None:
    """Training leaves absent classes alone, but the closed form lowers them, which is undone."""
    held = set(site.train.labels.tolist())
    absent = [name for label, name in enumerate(origin.classes) if label not in held]
    if not (absent and _may_forget(origin, site)):
        return None
    warn(
        f"None of these examples is of {some(absent)}, so the site's model will often miss that. "
        "Add some if it occurs there."
    )
    if len(site.validation) or len(held) == 1:
        return None
    return -math.log(LACKING) if is_solved and settings.class_weights == "balanced" else 0.0


def plenty(origin: StoredRun) -> int:
    return max(SPLIT_FROM, SPLIT_FROM_PER_CLASS * len(origin.classes))
