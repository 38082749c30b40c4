"""Diversity transferring in a pretrained network: its early feature maps in other sites' styles.

An image's style at a stage is the mean and the deviation of each channel there. A site's is the
mean and the deviation of that over its images, which is all that it sends.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from unskew.encoders.layers import stages_of
from unskew.methods.exchange import Exchange, LocalResult, Part, nothing
from unskew.methods.phase import Batch
from unskew.methods.styles import STYLE, STYLE_FLOOR, gather_styles
from unskew.tensors import Tensors, prefixed, section

SPREAD = 1.5
"""Styles are drawn from further out than any site's, since a new site's will lie there."""


class _SeenEnough(Exception):
    """The later stages are not needed."""


@dataclass(frozen=True)
class MapStyles:
    stages: tuple[int, ...]

    @classmethod
    def of(cls, trunk: nn.Module, shape: tuple[int, ...]) -> Self:
        """The stages a quarter and half of the way up, if they give maps as convolutions do."""
        count = len(stages_of(trunk))
        found: dict[int, Any] = {}
        with torch.no_grad(), cls((count // 4, count // 2))._watching(trunk, found.__setitem__):
            trunk(torch.zeros(2, *shape))
        maps = {k: m.shape for k, m in found.items() if isinstance(m, Tensor) and m.ndim == 4}
        return cls(tuple(stage for stage, size in maps.items() if size[2] == size[3] > 1))

    @property
    def noise(self) -> int:
        """The random values that `restyling` needs for each example."""
        return 2 * len(self.stages)

    def exchange(self) -> Exchange:
        parts = {STYLE: Part("each", "statistics", optional=True)}
        return Exchange("styles", parts, nothing, self._measure, self._reply, gather_styles)

    @contextmanager
    def restyling(self, trunk: nn.Module, batch: Batch, share: float) -> Iterator[None]:
        """At each stage, a share of the images take another's style, as another site has it."""
        own, others = section(batch.private, STYLE), section(batch.message, STYLE)

        def restyle(stage: int, maps: Tensor) -> Tensor:
            names = f"{stage}/mean", f"{stage}/deviation"
            means, deviations = (others.get(name, own[name][None]) for name in names)
            pick, coin = torch.special.ndtr(batch.noise).split(2, 1)[self.stages.index(stage)].T
            site = (pick * len(means)).long().clamp(max=len(means) - 1)
            old = _styles(maps.detach())
            partner = (old.roll(1 + stage, 0) - own[names[0]]) / own[names[1]]
            drawn = torch.lerp(means.mean(0), means[site] + partner * deviations[site], SPREAD)
            new = drawn.where((coin < share)[:, None, None], old)
            scale = (new[:, 1].clamp(min=0) + STYLE_FLOOR) / (old[:, 1] + STYLE_FLOOR)
            shift = new[:, 0] - scale * old[:, 0]
            return torch.addcmul(
                shift[..., None, None].to(maps), maps, scale[..., None, None].to(maps)
            )

        with self._watching(trunk, restyle if own else lambda *_: None):
            yield

    @contextmanager
    def _watching(self, trunk: nn.Module, watch: Callable[[int, Tensor], Any]) -> Iterator[None]:
        layers = {stages_of(trunk)[stage]: stage for stage in self.stages}
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, y: watch(layers[m], y))
                )
            yield

    def _measure(self, model: Any, batch: Batch) -> Tensors:
        sums = {"count": torch.tensor(len(batch.x))}

        def add_up(stage: int, maps: Tensor) -> None:
            styles = _styles(maps).double()
            sums[f"{stage}/sum"], sums[f"{stage}/squares"] = styles.sum(0), styles.square().sum(0)
            if stage == self.stages[-1]:
                raise _SeenEnough

        with suppress(_SeenEnough), self._watching(model.extractor.trunk, add_up):
            model.extractor.trunk(batch.x)
        return sums

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        style: Tensors = {}
        if not (count := result.measured["count"]):  # too few patients to show any
            return {}, {}
        for stage in self.stages:
            mean, squares = (result.measured[f"{stage}/{k}"] / count for k in ("sum", "squares"))
            deviation = (squares - mean.square()).clamp(min=0).sqrt() + STYLE_FLOOR / 10
            style |= {f"{stage}/mean": mean.float(), f"{stage}/deviation": deviation.float()}
        return prefixed(style, STYLE), prefixed(style, STYLE)


def _styles(maps: Tensor) -> Tensor:
    """As (image, mean or deviation, channel)."""
    mean = maps.mean((2, 3), keepdim=True)
    variance = (maps - mean).square().mean((2, 3))
    styles = torch.stack([mean.flatten(1), variance.sqrt()], 1)
    return styles.float() if styles.dtype == torch.bfloat16 else styles
