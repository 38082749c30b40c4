"""The federated methods. They touch no file, start no process and print nothing."""

from unskew.config.plugins import import_plugin, is_plugin, plugin_name
from unskew.errors import InputError
from unskew.methods.contract import Method
from unskew.methods.dfl import DFL, PaperDFL
from unskew.methods.dfl_joint import JointDFL
from unskew.methods.dfl_linear import LinearDFL, LinearLocal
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
from unskew.methods.fedyogi import FedYogi
from unskew.methods.fenda import FENDA
from unskew.methods.scaffold import Scaffold
from unskew.text import suggest

METHODS: dict[str, type[Method]] = {
    "dfl": JointDFL,
    "dfl-alternating": DFL,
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
