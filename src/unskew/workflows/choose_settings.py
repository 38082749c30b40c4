"""Every default that depends on another setting, on the data or on the machine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unskew.config.layers import Values, override, validate
from unskew.config.plugins import is_plugin, is_published, plugin_name
from unskew.config.presets import PRESETS, SEGMENTING, SEGMENTING_BACKBONE, TUNED_STAGES, TUNING
from unskew.config.settings import Settings
from unskew.data import BENCHMARKS
from unskew.encoders.architecture import hub_model, starts_trained
from unskew.engine.client.inputs import Hardware
from unskew.engine.simulation.executors import resolve_execution
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.methods import METHODS
from unskew.names import warn
from unskew.runs import migrate
from unskew.runs.run_config import RunConfig, check_sensitivity
from unskew.runs.trained import StoredRun
from unskew.tasks import TASKS, Task
from unskew.workflows import privacy

DEFAULT_PRESET, SOLVED_METHOD, TRAINED_METHOD = "quick", "dfl-linear", "dfl"
TUNED_PRESET = "tuned"
SOLVED_VALIDATION_SHARE = 0.05
"""The closed form chooses nothing on validation data, so more of it can be trained on."""
FROZEN_ROUNDS = 10
"""Small branches on good features converge quickly."""
ONE_STEP_ROUNDS = 100
"""Sites that share their noise take a single step in each."""
SPLIT_SETTINGS = ("split_seed", "validation_share", "test_share")
TRAINING_SETTINGS = frozenset(
    {"method", "methods", "init", "unfreeze", "lora", "width", "rounds", "patience", "select"}
    | {"local_epochs", "local_steps", "fewest_steps", "batch_size", "clients_per_round"}
    | {"evaluate_every", "optimizer", "lr", "momentum", "weight_decay", "clip_norm", "schedule"}
    | {"augment", "transform", "restyle", "reestimate"}
)
"""Whoever sets one of these has not asked for the default preset."""
NETWORK_SETTINGS = frozenset(
    {"preset", "backbone", "weights", "pretrained", "freeze", "layers", "image_size", "epsilon"}
)


def choose_settings(
    given: Mapping[str, Any], spec: InputSpec | None = None, clients: int = 1
) -> RunConfig:
    """The user's settings, over those of an earlier run, a preset, the method and the task.

    Some are needed to read the data, so it is called twice: without `spec`, and then with that and
    the first result's `given`.
    """
    values = _with_preset(_with_init(dict(given)))
    run_config = RunConfig.of(_with_true_method(values))
    device = Hardware.choose(run_config.settings.device).device
    run_config = _changed(
        run_config, {"metric": metric_for(run_config), "freeze": _is_frozen(run_config)}
    )
    run_config = _changed(run_config, {"closed_form": _has_closed_form(run_config)})
    hub = hub_model(run_config.settings)
    run_config = run_config.with_settings(backbone_config=hub and hub.stored())
    if spec is None:
        return run_config
    run_config = _changed(run_config, _without_backbone(run_config.settings, spec))
    run_config = _changed(run_config, _for_data(run_config.settings, spec))
    settings = run_config.settings
    privacy.check(settings, run_config.method, spec)
    per_round = (
        1 if run_config.method.pools_data else min(clients, settings.clients_per_round or clients)
    )
    return _changed(run_config, resolve_execution(settings, per_round, device))


def with_tuning(values: Values, source: Any) -> Values:
    """`--method dfl` means `tuned`, unless more is said of the network or of its training.

    A benchmark has a network of its own, and so has segmentation.
    """
    said = values.keys() & TRAINING_SETTINGS | values.keys() & NETWORK_SETTINGS
    has_its_own = isinstance(source, str) and source in BENCHMARKS
    has_its_own |= _task(values).has_masks
    is_bare = said == {"method"} and values["method"] == TRAINED_METHOD and not has_its_own
    return values | {"preset": TUNED_PRESET} if is_bare else values


def metric_for(run_config: RunConfig) -> str:
    """It also refuses what the task has no use for."""
    settings = run_config.settings
    task, name = TASKS[settings.task], settings.task
    if not run_config.method.can_do(name):
        able = ", ".join(method for method, each in METHODS.items() if each.can_do(name))
        raise InputError(
            f"The method {settings.method} cannot do {name}. Use one of {able}. A method of your "
            "own names what it can do in `tasks` and `segments`."
        )
    metric = settings.metric if "metric" in settings.model_fields_set else task.choices[0]
    metric = "r2" if metric == "rmse" else metric  # it ranks a site's models alike, and has no unit
    if metric not in task.choices:
        raise InputError(
            f"--metric {settings.metric} is not for {name}. Use {', '.join(task.choices)}."
        )
    if not task.is_single_label and settings.class_weights not in (None, "none"):
        raise InputError(f"class_weights are not for {name}. Leave them out.")
    check_sensitivity(settings.sensitivity or {}, name)
    roles = {"time", "event"} & (settings.column or {}).keys() - {*task.label_roles}
    if roles or (settings.times and not task.label_roles):
        raise InputError("Times and events are for --task survival. Add that, or leave them out.")
    return metric


def usual_weights(task: str, metric: str) -> str:
    return "balanced" if TASKS[task].is_single_label and metric != "accuracy" else "none"


def is_solved(values: Mapping[str, Any]) -> bool:
    """Whether a run with this config.toml is the closed form. Only one on images has a size."""
    return solves(values["method"]) and bool(values.get("freeze") or "image_size" not in values)


def _changed(run_config: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    """They do not count as given."""
    return replace(run_config.with_settings(**changes), given=run_config.given)


def _task(values: Values) -> Task:
    return TASKS[str(values.get("task", Settings().task))]


def solves(method: Any) -> bool:
    return isinstance(method, str) and method in METHODS and METHODS[method].freezes


def _with_init(values: Values) -> Values:
    """The earlier run's network, and its splits, so that what it trained on stays out of tests."""
    if not isinstance(values.get("init"), str):
        return values
    earlier = StoredRun(values["init"]).folder.read_config()
    if is_plugin(str(earlier.get("backbone"))) and "backbone" not in values:
        raise InputError(f"{values['init']} used your own backbone. Pass it again as --backbone.")
    kept = ["backbone", "backbone_config", "layers", "deviations", "width", "image_size"]
    kept += [
        "pretrained",
        "freeze",
        "unfreeze",
        "lora",
        "closed_form",
        "task",
        "window",
        "text_model",
        "per",
        "dictionary",
        *SPLIT_SETTINGS,
    ]
    if is_solved(earlier) and not (
        values.get("preset") or values.keys() & TRAINING_SETTINGS - {"init"}
    ):
        kept += ["method", "methods", "feature_precision", "sensitivity"]
        kept += [] if "metric" in values else ["metric", "class_weights"]  # which follow the metric
    return {key: earlier[key] for key in kept if key in earlier} | values


def _with_preset(values: Values) -> Values:
    """The preset's settings under the user's. Its layers and size go with its own backbone."""
    if _task(values).has_masks:
        return _for_masks(values)
    name = values.get("preset") or (None if _asks_for_training(values) else DEFAULT_PRESET)
    if not isinstance(name, str) or name not in PRESETS:
        return {"method": TRAINED_METHOD, **values}
    own, task = PRESETS[name], _task(values)
    preset: Values = {"method": SOLVED_METHOD if task.head else TRAINED_METHOD, "freeze": True}
    if name == TUNED_PRESET:
        said = {*values, *_tables(values).get(plugin_name((TUNING | values)["method"]), ())}
        preset = TUNING | ({} if said & {"lora", "freeze"} else {"unfreeze": TUNED_STAGES})
    preset |= own if values.get("backbone", own["backbone"]) == own["backbone"] else {}
    if "layers" in values:  # whoever chooses the layers chooses what they give
        preset.pop("deviations", None)
    is_frozen = values.get("freeze", True) and not (preset | values).keys() & {"unfreeze", "lora"}
    if is_frozen and solves((preset | values)["method"]):
        preset["validation_share"] = SOLVED_VALIDATION_SHARE
    return override(preset, values) | {"preset": name}


def _for_masks(values: Values) -> Values:
    """There is one recipe, which any setting of training changes."""
    own = SEGMENTING_BACKBONE
    is_own = values.get("backbone", own["backbone"]) == own["backbone"]
    values = override(SEGMENTING | (own if is_own else {}), values)
    is_tuned = values.get("preset") == TUNED_PRESET or values.get("unfreeze") or values.get("lora")
    if is_tuned or not values["freeze"] or values.get("restyle"):
        raise InputError(
            "Segmentation trains a decoder on a frozen backbone. Leave out --preset tuned, "
            "--unfreeze, --lora, --no-freeze and restyle."
        )
    return values


def _asks_for_training(values: Values) -> bool:
    """A network of the user's or of ours is taken to be untrained, unless it is to be frozen."""
    backbone = values.get("backbone")
    is_trained = backbone is None or (isinstance(backbone, str) and is_published(backbone))
    is_frozen = values.get("freeze", is_trained and values.get("pretrained", True))
    tables = values.get("methods")
    is_of_closed_form = isinstance(tables, dict) and "dfl-linear" in tables and len(tables) == 1
    asked = values.keys() & TRAINING_SETTINGS - ({"methods"} if is_of_closed_form else set())
    return bool(asked) or not is_frozen


def _tables(values: Values) -> dict[str, Values]:
    return validate(Settings, {"methods": values.get("methods", {})}).methods


def _with_true_method(values: Values) -> Values:
    """A table with a `method` key names a variant of that method, such as an ablation."""
    tables = _tables(values)
    if "method" in (variant := tables.get(plugin_name(values["method"]), {})):
        base = plugin_name(variant["method"])
        table = override(tables.get(base, {}), variant)
        table.pop("method")
        values = values | {"method": variant["method"], "methods": tables | {base: table}}
    migrated = migrate.given_settings(values)
    if migrated["method"] != values["method"]:
        warn(
            f"Only {migrated['method']} has the options that were given for {values['method']}, so "
            "it runs in its place. Name it as the method, or leave them out."
        )
    return migrated


def _is_frozen(run_config: RunConfig) -> bool:
    settings = run_config.settings
    is_open = run_config.method.freezes and "freeze" not in settings.model_fields_set
    return (starts_trained(settings) if is_open else settings.freeze) and not settings.trains_part


def _has_closed_form(run_config: RunConfig) -> bool | None:
    """Unset where it would mean nothing."""
    settings = run_config.settings
    is_solved_anyway = settings.freeze and run_config.method.freezes
    if is_solved_anyway or settings.epsilon or not settings.has_trunk:
        return None
    return settings.closed_form is not False


def _without_backbone(settings: Settings, spec: InputSpec) -> Values:
    """A preset's is for pictures, and a study's settings are written before any data is seen."""
    if spec.input.has_pixels or not (settings.preset and is_published(settings.backbone)):
        return {}
    if settings.preset == TUNED_PRESET:
        raise InputError(
            f"--preset tuned fine-tunes a network for images, and these are {spec.kind}. Leave "
            "the preset out."
        )
    unset = ["backbone", "backbone_config", "layers", "deviations", "feature_precision"]
    if not spec.input.is_features:
        warn(
            f"No pretrained backbone takes {spec.kind}, so nothing is frozen, and their own "
            "network is trained in rounds."
        )
    elif settings.backbone != PRESETS[settings.preset]["backbone"]:
        warn(f"The backbone {settings.backbone} is for images, so it is not used on {spec.kind}.")
    return dict.fromkeys(unset) | {"freeze": False}


def _for_data(settings: Settings, spec: InputSpec) -> Values:
    backbone = settings.backbone or spec.input.backbone
    for flag in ("freeze", "unfreeze", "lora"):
        if getattr(settings, flag) and not starts_trained(settings):
            raise InputError(
                f"--{flag} needs a trained backbone, such as --backbone resnet18 or a --preset."
            )
    if spec.is_pooled and spec.input.has_pixels and not settings.freeze:
        raise InputError(
            "One answer for many pictures takes a frozen backbone. Leave out the settings of "
            "training, or add --preset quick to them. To train on the slices of a DICOM series one "
            "by one, pass --per example."
        )
    if settings.transform and (settings.freeze or settings.epsilon):
        raise InputError(
            "A transform needs a backbone that trains, since a frozen one sees each input once. "
            "Leave it out, or use --unfreeze or --lora without --epsilon."
        )
    is_tuned = is_published(backbone) and starts_trained(settings)
    gentle = is_tuned and not (settings.freeze or settings.lora)
    lr = (0.03 if settings.optimizer == "sgd" else 0.001) / (10 if gentle else 1)
    if settings.preset == TUNED_PRESET and gentle:  # it has few rounds
        lr *= 2
    rounds = settings.rounds
    if "rounds" not in settings.model_fields_set:
        usual = FROZEN_ROUNDS if settings.freeze else rounds
        rounds = ONE_STEP_ROUNDS if (settings.trusted_sites or 1) > 1 else usual
    return {
        "rounds": rounds,
        "backbone": backbone,
        "image_size": spec.shape[0] if spec.input.has_pixels else None,
        "lr": settings.lr or lr,
        "class_weights": settings.class_weights or usual_weights(settings.task, settings.metric),
        "augment": () if spec.input.is_features or settings.freeze else settings.augment,
    }
