"""`unskew clear-cache`."""

import typer

app = typer.Typer()

# UNSKEW_CACHE may name a folder that has an `images` or a `features` of the user's own.
_HEX = "[0-9a-f]"
_CACHED = (
    *(f"images/{_HEX * 32}/{name}" for name in ("seal", "pixels", "index.json", "lock")),
    *(f"features/{_HEX * 64}.sqlite{suffix}" for suffix in ("", "-journal")),
)


@app.command()
def clear_cache() -> None:
    """Delete the decoded images and the features that earlier commands have cached."""
    from unskew.data import cache_folder
    from unskew.runs.storage import delete

    delete(cache_folder(), _CACHED)
    print(f"No images and no features are cached in {cache_folder()}.")
