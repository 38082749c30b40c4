"""The federated methods. They touch no file, start no process and print nothing."""

from typing import Any

from unskew.config.plugins import import_plugin, is_plugin, plugin_name
from unskew.errors import InputError
from unskew.methods.closed_form import MOST_FEATURES
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.dfl import AlternatingDFL, PaperDFL
from unskew.methods.dfl_joint import JointDFL
from unskew.methods.dfl_linear import LinearDFL, LinearLocal
from unskew.methods.dfl_masks import MaskDFL
from unskew.methods.dfl_tuned import InvariantBranch, TunedDFL
from unskew.methods.ditto import Ditto
from unskew.methods.fdse import FDSE
from unskew.methods.fedadam import FedAdam
from unskew.methods.fedavg import FedAvg, FineTunedFedAvg, Local, Pooled
from unskew.methods.fedbn import FedBN
from unskew.methods.fedfa import FedFA
from unskew.methods.fedgen import FedGen
from unskew.methods.fedproto import FedProto
from unskew.methods.fedprox import FedProx
from unskew.methods.fedrod import FedRoD
from unskew.methods.fedsr import FedSR
from unskew.methods.fedyogi import FedYogi
from unskew.methods.fenda import FENDA
from unskew.methods.scaffold import Scaffold
from unskew.methods.tuning import Tuning
from unskew.methods.warm_start import WarmStart
from unskew.tasks import TASKS
from unskew.text import suggest

METHODS: dict[str, type[Method]] = {
    "dfl": JointDFL,
    "dfl-alternating": AlternatingDFL,
    "dfl-linear": LinearDFL,
    "dfl-paper": PaperDFL,
    "ditto": Ditto,
    "fdse": FDSE,
    "fedadam": FedAdam,
    "fedavg": FedAvg,
    "fedavg-ft": FineTunedFedAvg,
    "fedbn": FedBN,
    "fedfa": FedFA,
    "fedgen": FedGen,
    "fedproto": FedProto,
    "fedprox": FedProx,
    "fedrod": FedRoD,
    "fedsr": FedSR,
    "fedyogi": FedYogi,
    "fenda": FENDA,
    "local": Local,
    "local-linear": LinearLocal,
    "pooled": Pooled,
    "scaffold": Scaffold,
}
BASELINES = frozenset(name for name in METHODS if not name.startswith(("dfl", "pooled")))
"""What a comparison measures the others against. `pooled` is a reference, not a rival."""


def find_method(method: str | type[Method]) -> type[Method]:
    """The class of a method that the user named or passed."""
    if isinstance(method, str) and not is_plugin(method):
        if method not in METHODS:
            raise InputError(
                f"Unknown method {method!r}.{suggest(method, METHODS)} "
                f"Use one of {', '.join(METHODS)}, or module:name."
            )
        return METHODS[method]
    found = import_plugin(method) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{plugin_name(method)} is not a subclass of unskew.Method.")
    return found


def make_method(kind: type[Method], options: Any, task: ModelSpec) -> Method:
    """With the closed form around it, where the settings ask for that and it can be solved."""
    if kind is JointDFL and TASKS[task.settings.task].has_masks:
        return MaskDFL(options, task)
    settings, method = task.settings, kind(options, task)
    width = task.input_shape[0] if settings.freeze else task.features
    is_solvable = TASKS[settings.task].head and width <= MOST_FEATURES and settings.has_trunk
    if not (settings.closed_form and is_solvable and method.exchanges().round):
        return method
    if settings.freeze:
        return WarmStart(method)
    if kind is JointDFL:
        return TunedDFL(InvariantBranch(options, task))
    if kind in (LinearDFL, LinearLocal):
        return Tuning((FedAvg if kind is LinearDFL else Local)(options, task), options.head)
    if Tuning.suits(method.network()):
        return Tuning(method)
    raise InputError(
        f"{kind.__name__} cannot start from the closed form as other methods do, since its network "
        "has no `extractor`. Give the backbone that name, or pass --set closed_form=false."
    )
