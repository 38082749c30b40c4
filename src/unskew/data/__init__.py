"""A source becomes a Federation: named clients, each with train, validation and test examples."""

from unskew.data.benchmarks import BENCHMARKS
from unskew.data.federation import SPLITS, Client, Examples, Federation, Indices, InputSpec, Store
from unskew.data.images.cache import cache_folder
from unskew.data.load import load_federation
from unskew.data.sources.kinds import Source
from unskew.data.stores import concatenate
from unskew.data.unlabelled import has_labels, load_unlabelled

__all__ = [
    "BENCHMARKS",
    "SPLITS",
    "Client",
    "Examples",
    "Federation",
    "Indices",
    "InputSpec",
    "Source",
    "Store",
    "cache_folder",
    "concatenate",
    "has_labels",
    "load_federation",
    "load_unlabelled",
]
