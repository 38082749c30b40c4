"""`unskew clear-cache`."""

import shutil

import typer

app = typer.Typer()


@app.command()
def clear_cache() -> None:
    """Delete the decoded images and the features that earlier commands have cached."""
    from unskew.data import cache_folder

    for folder in (cache_folder() / name for name in ("images", "features")):
        if folder.exists():
            shutil.rmtree(folder)
            print(f"Deleted {folder}.")
    print("No images and no features are cached.")
