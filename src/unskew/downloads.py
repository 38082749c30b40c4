"""Files of a model on the Hugging Face hub, from its cache or its server."""

import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from unskew.errors import UnskewError
from unskew.progress import log

_WITHOUT_WEIGHTS = "To train without downloaded weights, use --backbone small with no --preset."
# Through these, a configuration could name code or further files to load. Labels are only bulk.
_UNWANTED = re.compile(
    r"^_|auto_map|implementation|quantiz|pretrained(?!_window_size)|_path$|id2label|label2id"
)


def harmless(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: harmless(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _UNWANTED.search(key)
    }


def downloaded(repository: str, patterns: list[str], advice: str) -> Path:
    """The folder that holds those files. Only the first pattern must match, or `advice` is due."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    snapshot, cached = partial(snapshot_download, repository, allow_patterns=patterns), None
    with suppress(OSError):
        cached = Path(snapshot(local_files_only=True))
    if cached and all((cached / pattern).is_file() for pattern in patterns):
        return cached
    try:
        _ask_for(repository)
        log.info("Fetching %s of %s", patterns[0], repository)
        with disable_progress_bars():
            if len(patterns) == 1:  # which spares a listing, and so works with any mirror
                return Path(hf_hub_download(repository, patterns[0])).parent
            return Path(snapshot())
    except Exception as error:  # the hub's site raises many unrelated types
        if cached and any(cached.glob(patterns[0])):
            return cached
        if isinstance(error, RepositoryNotFoundError):
            advice = f"Check its name, and for a private model run `hf auth login`. {advice}"
        raise cannot_download(repository, error, advice) from error


def cannot_download(name: str, error: Exception, advice: str) -> UnskewError:
    said = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return UnskewError(
        f"Cannot download {name} ({said or type(error).__name__}). {advice} {_WITHOUT_WEIGHTS}"
    )


def _ask_for(repository: str) -> None:
    """Fail soon if the hub is out of reach, where a download would retry or hang for minutes.

    The request's own timeout starts anew for each address of the server, so a thread bounds it.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    answer: Future[object] = Future()
    seconds = constants.HF_HUB_ETAG_TIMEOUT

    def ask() -> None:
        try:
            url = hf_hub_url(repository, "config.json")
            answer.set_result(get_hf_file_metadata(url, timeout=seconds))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError("timed out")
    answer.result()
