"""A torch data set's labels keep their names, however it is wrapped or joined."""

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets import ImageFolder

from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.errors import InputError, UnskewWarning

pytestmark = pytest.mark.filterwarnings("error::unskew.errors.UnskewWarning")


def labels(data, **settings):
    options = DataSettings(image_size=8, validation_share=0, test_share=0, **settings)
    federation = load_federation({"a": data}, options)
    return [federation.classes[label] for label in federation.clients["a"].train.labels]


class Wrapper(Dataset):
    def __init__(self, base, rows=None):
        self.base, self.rows = base, rows or range(len(base))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.base[self.rows[row]]


def test_names_survive_nested_wrappers_and_joins(two_clients):
    joined = ConcatDataset([Wrapper(ImageFolder(two_clients / name)) for name in "ab"])
    assert labels(Wrapper(Subset(joined, [39, 0, 20, 10]))) == ["eel", "cat", "dog", "dog"]


def test_class_to_idx_names_the_labels(two_clients):
    class Reversed(ImageFolder):
        def find_classes(self, directory):
            return ["cat", "dog"], {"cat": 1, "dog": 0}

    assert labels(Reversed(two_clients / "a")) == ["cat"] * 10 + ["dog"] * 10


@pytest.mark.parametrize(
    ("transform", "message", "expected"),
    [
        (lambda y: y + 1, "1 is dog, 2 is eel", ["dog", "eel"]),
        (lambda y: 7, "regroups", ["7", "7"]),
    ],
)
def test_a_target_transform_renames_nothing(two_clients, transform, message, expected):
    with pytest.warns(UnskewWarning, match=message):
        assert labels(ImageFolder(two_clients / "b", target_transform=transform))[::10] == expected


def test_a_wrapper_that_picks_its_own_rows_is_read_with_a_warning(two_clients):
    with pytest.warns(UnskewWarning, match="cannot be checked"):
        assert labels(Wrapper(ImageFolder(two_clients / "b"), [19, 0])) == ["eel", "dog"]


def test_names_and_numbers_do_not_mix_unsaid(two_clients):
    named = ImageFolder(two_clients / "a")
    numbered = list(ImageFolder(two_clients / "b"))
    with pytest.raises(InputError, match=r"a names its classes .* and b numbers them"):
        load_federation({"a": named, "b": numbered}, DataSettings())
    with pytest.raises(InputError, match="others that only number them"):
        labels(ConcatDataset([named, Wrapper(numbered)]))


def test_multi_hot_rows_are_called_multi_label():
    with pytest.raises(InputError, match="pass --task multi-label") as caught:
        labels((np.eye(2), np.array([[1, 1], [0, 1]])))
    assert "argmax" not in str(caught.value)
