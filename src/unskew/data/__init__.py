"""A source becomes a Federation: named sites, each with train, validation and test examples."""

from unskew.data.appearance import appearance
from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import SPLITS, Client, Examples, Federation, Store
from unskew.data.identities import group_keys, group_numbers
from unskew.data.load import load_federation
from unskew.data.sources.reader import Source
from unskew.data.stores import Streamed, concatenate
from unskew.data.unlabelled import has_labels, load_unlabelled
from unskew.inputs.images.cache import cache_folder

__all__ = [
    "BENCHMARKS",
    "SPLITS",
    "Client",
    "Examples",
    "Federation",
    "Source",
    "Store",
    "Streamed",
    "appearance",
    "cache_folder",
    "concatenate",
    "group_keys",
    "group_numbers",
    "has_labels",
    "load_federation",
    "load_unlabelled",
]
