"""The built-in benchmarks: public data sets, dealt to sites with a known skew."""

from collections.abc import Callable
from typing import Literal

from unskew.config.data import DataSettings
from unskew.data.benchmarks.domainnet import load_domainnet
from unskew.data.benchmarks.dsprites import load_dsprites
from unskew.data.benchmarks.mnist import load_colored_mnist, load_demo
from unskew.data.benchmarks.shapes3d import load_shapes3d
from unskew.data.federation import Federation
from unskew.inputs import InputSpec
from unskew.inputs.images import Images

# Each loader, and the side of its images unless another is asked for.
_LOADERS: dict[str, tuple[Callable[[DataSettings, InputSpec], Federation], int]] = {
    "demo": (load_demo, 28),
    "colored-mnist": (load_colored_mnist, 28),
    "dsprites": (load_dsprites, 64),
    "shapes3d": (load_shapes3d, 64),
    "domainnet": (load_domainnet, 256),
}
BENCHMARKS = tuple(_LOADERS)


def load_benchmark(
    name: str,
    settings: DataSettings,
    side: int | None,
    interpolation: Literal["bilinear", "bicubic"],
) -> Federation:
    load, native = _LOADERS[name]
    side = side or native
    return load(settings, InputSpec((side, side, 3), interpolation, Images.name))
