"""A run's settings together with the code that they name."""

import re
import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import tomli_w
from torch import Tensor, nn

from unskew.config.base import Options
from unskew.config.layers import Values, override, validate
from unskew.config.plugins import import_plugin, is_plugin, plugin_name
from unskew.config.settings import Settings
from unskew.encoders.architecture import Architecture, OwnBackbone
from unskew.encoders.reference import usual_correlations
from unskew.errors import InputError, UnskewWarning
from unskew.heads.head import HEADS
from unskew.inputs import Input, InputSpec
from unskew.methods import find_method, make_method
from unskew.methods.contract import Method, ModelSpec
from unskew.randomness import generator, seeded_torch
from unskew.runs import migrate
from unskew.runs.code_hash import code_hash, own_source, source_hash
from unskew.runs.folder import RunFolder
from unskew.runs.user_sources import Opaque
from unskew.tasks import TASKS
from unskew.tensors import Transform
from unskew.text import short_hash, some, suggest


@dataclass(frozen=True)
class InitialModel:
    """A method made for some data, with its network at the initial weights."""

    method: Method
    network: nn.Module
    trunk: nn.Module | None
    """The backbone, if it is constant. A run stores it once."""
    transform: Transform | None = None
    hastens_statistics: bool = True
    """False for a run of an earlier format, which goes on as it began."""

    @property
    def embedder(self) -> nn.Module | None:
        """The trunk, where the network takes its features in place of the inputs."""
        return self.trunk if self.method.task.settings.freeze else None


@dataclass(frozen=True)
class RunConfig:
    settings: Settings
    method: type[Method]
    options: Options
    own_backbone: OwnBackbone | None = None
    transform: Transform | None = None
    given: Values = field(default_factory=dict, repr=False)
    """What it was made from, in which a method or a backbone may be an object."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """It checks what `choose_settings` or a folder gives, and finds the code that it names."""
        given, method = dict(values), find_method(values["method"])
        backbone = given.get("backbone")
        if isinstance(backbone, str):
            backbone = import_plugin(backbone) if is_plugin(backbone) else None
        if backbone is not None and not callable(backbone):
            raise InputError("A backbone is a name, an nn.Module, or a function that makes one.")
        transform = given.get("transform")
        transform = import_plugin(transform) if isinstance(transform, str) else transform
        if transform is not None and (isinstance(transform, type) or not callable(transform)):
            raise InputError("A transform is a function, or an object that can be called.")
        code = ("method", "backbone", "transform")
        given |= {key: plugin_name(given[key]) for key in code if given.get(key) is not None}

        general = validate(Settings, given)
        for name, table in general.methods.items():
            base = table.get("method", name)
            if name != general.method and not is_plugin(str(base)):
                _split_table(find_method(migrate.true_method(base, table)), name, table)
        table = general.methods.get(general.method, {})
        for_method, options = _split_table(method, general.method, table)
        layers = override(override(method.defaults, given), for_method)
        settings = validate(Settings, layers | {"methods": {}})
        return cls(settings, method, options, backbone, transform, dict(values))

    @classmethod
    def from_folder(
        cls, folder: RunFolder, method: Any = None, backbone: Any = None, **changes: Any
    ) -> Self:
        """A folder is data, so code that it names is used only if the user passes it again."""
        values = folder.read_config()
        values.pop("preset", None)  # it was expanded when the run began
        values.pop("transform", None)  # only `resume` needs it, and has it among the changes
        recorded = {key: str(values.get(key)) for key in ("method", "backbone")}
        for key, passed in {"method": method, "backbone": backbone}.items():
            if is_plugin(recorded[key]) and passed is None:
                raise InputError(
                    f"{folder.path} was trained with your own {key}, {recorded[key]}. A run folder "
                    f"never imports code: if you trust it, pass it again as --{key}."
                )
            if is_plugin(recorded[key]):
                values[key] = passed
            elif passed not in (None, recorded[key]):
                raise InputError(f"{folder.path} was trained with the {key} {recorded[key]}.")
        table = values.get("methods", {}).get(recorded["method"], {})
        if "method" in table:  # it would name code in place of the method above
            raise InputError(f"{folder.config} must not set methods.{recorded['method']}.method.")
        values["methods"] = {plugin_name(values["method"]): table}
        return cls.of(values | {k: v for k, v in changes.items() if v is not None})

    def own_code(self) -> tuple[type[Method] | None, OwnBackbone | None]:
        """The method and the backbone where they are the user's, to open the run with."""
        return (self.method if is_plugin(self.settings.method) else None), self.own_backbone

    def with_settings(self, **changes: Any) -> Self:
        return replace(
            self, settings=self.settings.model_copy(update=changes), given=self.given | changes
        )

    def values(self) -> Values:
        """Every setting, presets expanded, so that it outlives a change of defaults."""
        options = self.options.model_dump(mode="json", exclude_none=True)
        general = self.settings.model_dump(mode="json", exclude_none=True)
        return general | {"methods": {self.settings.method: options}}

    def toml(self) -> str:
        text = tomli_w.dumps(self.values())
        if line := re.search(r".*[\ud800-\udfff].*", text):
            raise InputError(f"A setting holds a name that is not UTF-8: {line[0]!a}. Rename it.")
        return text

    def code_hash(self, kind: Input) -> str:
        """Of all the code that decides a result, to reuse a run by.

        Code that cannot be compared gets a new hash at each call, and so is run again.
        """
        try:
            return code_hash(own_source(), self.method, kind, self.transform, *self._other_code())
        except Opaque as error:
            message = f"Earlier runs are not reused, since {error}."
            warnings.warn(message, UnskewWarning, stacklevel=2)
            return secrets.token_hex(32)

    def portable_code_hash(self) -> str:
        """Like `code_hash`, for machines whose versions of Python and PyTorch may differ."""
        try:
            return short_hash([own_source(), source_hash(self.method, *self._other_code())])
        except Opaque as error:
            raise InputError(
                f"The code cannot be compared between machines, since {error}. Put it in a "
                "module, and name it as module:name."
            ) from None

    def method_hash(self) -> str | None:
        """Of the method and the user's backbone, for run.json. None if they cannot be compared."""
        try:
            return source_hash(self.method, *self._other_code())
        except Opaque:
            return None

    def _other_code(self) -> tuple[Any, ...]:
        task = TASKS[self.settings.task]
        name = str(getattr(self.options, "head", None) or task.head)
        return self.own_backbone, task, name in HEADS and HEADS[name]

    def same_code_as(self, manifest: Mapping[str, Any]) -> bool:
        """Whether the user's own code, if any, is known to be as when this run.json was written."""
        if self.own_code() == (None, None):
            return True  # what is built in goes on by a stored run's settings, in every release
        return manifest["code"] is not None and manifest["code"] == self.method_hash()

    def build(
        self, spec: InputSpec, classes: int, load_weights: bool = False, is_new: bool = False
    ) -> InitialModel:
        """`load_weights` fetches pretrained weights, which a run folder already holds."""
        seed = self.settings.seed
        architecture = Architecture(
            self.settings, spec, self.own_backbone, load_weights, is_new, classes
        )
        with seeded_torch(generator(0, "trunk")):
            trunk = architecture.trunk

            @cache
            def reference() -> Tensor | None:
                if trunk is None or not (self.settings.freeze and spec.input.has_pixels):
                    return None
                return usual_correlations(trunk, spec, architecture.input_shape[0])

            task = ModelSpec(
                architecture.extractor,
                architecture.features,
                classes,
                architecture.input_shape,
                self.settings,
                architecture.input,
                reference,
                spec.table,
                len(spec.beside),
            )
            method = make_method(self.method, self.options, task)
        with seeded_torch(generator(seed, "weights")):
            return InitialModel(method, method.network(), trunk, self.transform)


def _split_table(method: type[Method], name: str, table: Values) -> tuple[Values, Options]:
    """A method's table holds its own options and general settings that apply to it alone."""
    general = set(Settings.model_fields) - set(method.Options.model_fields) - {"method", "methods"}
    for_method = {key: value for key, value in table.items() if key in general}
    if "backbone" in for_method and is_plugin(str(for_method["backbone"])):
        raise InputError(f"Give your own backbone as --backbone, not under [methods.{name}].")
    if "transform" in for_method:
        raise InputError(f"Give your transform as --transform, not under [methods.{name}].")
    validate(Settings, for_method, f"methods.{name}.")
    own = {key: value for key, value in table.items() if key not in {*general, "method"}}
    return for_method, validate(method.Options, own, f"methods.{name}.")


def check_sensitivity(asked: Mapping[str, float], task: str, classes: Sequence[str] = ()) -> None:
    """`classes` are checked once they are known."""
    if asked and TASKS[task].has_masks:
        raise InputError(f"--sensitivity is not for {task}. Leave it out.")
    if asked and not TASKS[task].has_classes:
        raise InputError(f"--sensitivity needs classes, and {task} has none. Leave it out.")
    if len(asked) > 1 and TASKS[task].is_single_label:
        raise InputError("An example gets one class, so give --sensitivity for only one.")
    check_named("sensitivity", asked if classes else (), classes)


def check_named(setting: str, names: Iterable[str], classes: Sequence[str]) -> None:
    for name in sorted(set(names) - set(classes)):
        raise InputError(
            f"{setting} names {name!r}, which is not a class.{suggest(name, classes)} "
            f"The classes are {some(classes)}."
        )
