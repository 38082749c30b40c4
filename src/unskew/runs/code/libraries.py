"""Telling a library, which its name and version identify, from a user's own code."""

import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

FRAMEWORKS = {
    **{name: name for name in ("numpy", "pydantic", "scipy", "timm", "torch", "torchvision")},
    "PIL": "pillow",
}
"""Libraries however they were installed: the name to import, and the name to install."""


def is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)  # a user's file may take the name
    return file is None or Path(file).is_relative_to(sys.base_prefix)


def is_installed(package: str) -> bool:
    return package in FRAMEWORKS or bool(_distributions(package))


def is_released(package: str) -> bool:
    """What pip took from a folder, a file or a repository can change and keep its version."""
    if package in FRAMEWORKS:
        return True
    distributions = _distributions(package)
    return bool(distributions) and not any(
        each.read_text("direct_url.json") and "conda" not in (each.read_text("INSTALLER") or "")
        for each in distributions
    )


@cache  # an upgrade changes the files, and not what this process has loaded
def version_of(package: str) -> str:
    """Without the build, such as +cpu, so that the shards of a comparison can differ in it."""
    if package in FRAMEWORKS:
        return metadata.version(FRAMEWORKS[package]).partition("+")[0]
    return " ".join(sorted(each.version for each in _distributions(package)))


def _distributions(package: str) -> list[metadata.Distribution]:
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = find_spec(package) if package.isidentifier() else None
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    # An editable install, and a file that hides an installed package, lie elsewhere.
    if not any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places):
        return []
    try:
        return [metadata.distribution(package)]
    except metadata.PackageNotFoundError:
        return [metadata.distribution(name) for name in _providers().get(package, ())]


_providers = cache(metadata.packages_distributions)  # slow: it reads every list of files
