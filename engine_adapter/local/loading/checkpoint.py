"""Finds a model's files, and downloads them if need be. This needs no torch, so a wrong name is reported at once."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from engine_adapter.errors import EngineError
from engine_adapter.local.error_text import first_line

DOWNLOADED_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.safetensors"]
# Repositories often hold the same weights again for other programs.
IGNORED_FILES = ["*/*", "consolidated*"]
QUIET_SECONDS = 1.5
"""No progress bar shows for this long, which is enough to find a model in the cache."""


def locate(model: str) -> Path:
    """The folder itself, or the model's place in the Hugging Face cache, downloaded with a progress bar if need be."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, DOWNLOADED_FILES)
        if not any(folder.glob("*.safetensors")):
            _download(model, ["pytorch_model*.bin"])
    if not (folder / "config.json").is_file():
        raise EngineError(500, f"Cannot load {model}: it has no config.json, so it is not a transformers model.")
    return folder.resolve()


def _download(model: str, files: list[str]) -> Path:
    try:
        with _progress_bars() as bar:
            return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=IGNORED_FILES, tqdm_class=bar))
    except GatedRepoError:
        cause = "it is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
    except (RepositoryNotFoundError, ValueError):
        cause = "there is no such folder, and no such model on Hugging Face. For a private one, set HF_TOKEN."
    except LocalEntryNotFoundError:
        cause = "there is no such folder, it is not in the cache, and Hugging Face did not give it. Check the name."
    except OSError as error:
        cause = first_line(error)
    raise EngineError(500, f"Cannot load {model}: {cause}")


@contextmanager
def _progress_bars() -> Iterator[type[tqdm]]:
    """Yield a class of progress bar that shows only after `QUIET_SECONDS`. Its bars are closed on the way out."""
    due = time.monotonic() + QUIET_SECONDS

    class DelayedBar(tqdm):
        """A progress bar that draws nothing until it is due."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]
            bars.callback(self.close)

        def display(self, *arguments: Any, **options: Any) -> Any:
            return time.monotonic() > due and super().display(*arguments, **options)

    with ExitStack() as bars:
        yield DelayedBar
