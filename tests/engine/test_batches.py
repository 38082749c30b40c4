import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.engine.client.augmentation import measure_style, style_changes
from unskew.engine.client.batches import Batches
from unskew.engine.client.inputs import Hardware
from unskew.inputs import INPUTS
from unskew.inputs.images.augmentation import draw_motions, move

CPU = Hardware(torch.device("cpu"))


def examples_of(x):
    rows = np.arange(len(x))
    return Examples(INPUTS["images" if x.ndim == 4 else "vectors"], x, rows, rows % 2, rows)


@given(st.integers(1, 100), st.integers(2, 40), st.integers(1, 3))
def test_every_example_is_used_about_equally_often(count, batch_size, epochs):
    settings = Settings(batch_size=batch_size, local_epochs=epochs, augment=())
    examples = examples_of(np.zeros((count, 1), np.float32))
    uses = np.bincount(Batches(examples, settings, CPU, np.random.default_rng(0)).index.ravel())
    assert len(uses) == count and epochs <= uses.min() and uses.max() <= uses.min() + 1


@pytest.mark.parametrize("side", [12, 13])
def test_motions_shift_and_flip_whole_pixels(side):
    image = torch.randint(256, (side, side, 3), dtype=torch.uint8)

    def variants(*kinds):
        motions = draw_motions(kinds, (200,), side, np.random.default_rng(0))
        moved = move(image.expand(200, -1, -1, -1).contiguous(), torch.from_numpy(motions))
        return {each.numpy().tobytes() for each in moved}

    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], mode="edge")
    shifts = {padded[r : r + side, c : c + side].tobytes() for r in range(3) for c in range(3)}
    assert variants() == {image.numpy().tobytes()}
    assert variants("flip") == {image.numpy().tobytes(), image.flip(1).numpy().tobytes()}
    assert variants("shift") == shifts
    assert len(variants("rotate")) > 20


def test_restyling_gives_the_other_clients_mean_and_deviation():
    x = np.random.default_rng(0).normal([1, 50], [4, 9], (3000, 2)).astype(np.float32)
    other = {"mean": torch.tensor([[-3.0, 0.0]]), "deviation": torch.tensor([[8.0, 3.0]])}
    scale, shift = style_changes(measure_style(examples_of(x), CPU), other)
    restyled = torch.from_numpy(x) * scale + shift
    assert restyled.mean(0).tolist() == pytest.approx([-3, 0], abs=1e-3)
    assert restyled.std(0).tolist() == pytest.approx([8, 3], rel=0.01)
