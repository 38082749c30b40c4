"""Images are first read each at its own scale. Here a site's are brought to a common one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from unskew.inputs.example import ExampleInfo, Levels
from unskew.inputs.images.decoding import THREADS
from unskew.inputs.images.scales import UNIT, common_scales, own_scale, stored_scales
from unskew.inputs.spec import InputSpec


def rescale(
    pixels: NDArray[Any], infos: Sequence[ExampleInfo], spec: InputSpec
) -> list[ExampleInfo]:
    """Write over the rows of `pixels` that are not at the right scale yet.

    With scales stored in `spec`, no image depends on another. Without, they decide together.
    """
    infos = list(infos)
    extents = {row: info.extent for row, info in enumerate(infos) if info.extent}
    if spec.plain_reading or not extents:
        return infos
    if stored := [scale for _, scale in spec.scales]:
        scales = [(stored_scales(e, stored) or [own_scale(e)])[0] for e in extents.values()]
    else:
        scales = common_scales(list(extents.values()))
    wanted = dict(zip(extents, scales, strict=True))

    def redo(row: int) -> None:
        info = infos[row]
        assert info.read_at  # only floats from 0 to 1 go without, and they keep their scale
        pixels[row], again = info.read_at(wanted[row])
        infos[row] = again._replace(picture=info.picture)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(redo, [row for row in wanted if wanted[row] != infos[row].scale]))
    return infos


def scales_in(infos: Sequence[ExampleInfo], spec: InputSpec) -> list[Levels]:
    """Those that later images must be read at too. Floats from 0 to 1 are told by their values."""
    return sorted({info.scale for info in infos if info.scale and not spec.plain_reading} - {UNIT})
