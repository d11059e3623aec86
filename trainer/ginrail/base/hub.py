"""Names such as hf:NAME@REVISION, and the folders that they stand for."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ginrail.base.errors import RunFailure, UsageError, causes, first_line
from ginrail.base.paths import as_path

PREFIX = "hf:"
# It marks a folder that peft saved.
ADAPTER = "adapter_config.json"
RETRY_SECONDS: Sequence[float] = (1, 4, 16)


class Snapshot(NamedTuple):
    folder: Path
    # hf:NAME@COMMIT or hf:/FOLDER, which means the same files at any later time.
    name: str

    def settings(self, file: str) -> dict[str, Any] | None:
        """The contents of a JSON file, if it has that one."""
        try:
            return dict(json.loads((self.folder / file).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError):
            raise UsageError(
                f"{self.name}: Its {file} isn't a JSON object. Fetch it again."
            ) from None

    def base(self) -> str | None:
        """The name of the model that it adapts, if it is an adapter. As in transformers, that is
        itself if it has a config too."""
        if (config := self.settings(ADAPTER)) is None:
            return None
        if (self.folder / "config.json").exists():
            return self.name
        if not (name := config.get("base_model_name_or_path")):
            raise UsageError(f"{self.name} names no base_model_name_or_path. Add it to {ADAPTER}.")
        is_pinned = config.get("revision") and not _folder_of(name)
        return f"{PREFIX}{name}" + (f"@{config['revision']}" if is_pinned else "")


def absolute(name: str) -> str:
    """Makes hf:FOLDER absolute, and leaves any other name as it is."""
    folder = _folder_of(name) if name.startswith(PREFIX) else None
    return f"{PREFIX}{folder}" if folder else name


def snapshot(name: str, patterns: Sequence[str]) -> Snapshot:
    """Fetches those of the model's files that match `patterns`, unless they are cached."""
    if folder := _folder_of(name):
        if not folder.is_dir():
            raise UsageError(f"{name} isn't a folder. Name one that has a model, or hf:OWNER/NAME.")
        return Snapshot(folder, f"{PREFIX}{folder}")
    for seconds in RETRY_SECONDS:
        with contextlib.suppress(_Busy):
            return _fetched(name, patterns)
        time.sleep(seconds)
    return _fetched(name, patterns)


class _Busy(RunFailure):
    """The hub is down, or limits requests."""


def _fetched(name: str, patterns: Sequence[str]) -> Snapshot:
    import huggingface_hub
    from huggingface_hub import errors, utils

    class UnlessQuick(utils.tqdm):  # Cached files would each show a bar too.
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})

    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    try:
        fetched = huggingface_hub.snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=list(patterns),
            tqdm_class=UnlessQuick,
        )
    except errors.HFValidationError:
        problem = "is neither a folder nor a model's name. Write hf:OWNER/NAME or hf:FOLDER"
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision '{revision}'. Name a branch, a tag or a commit"
    except errors.RepositoryNotFoundError:
        problem = "isn't on the Hugging Face hub. Check the name, or set HF_TOKEN if it is private"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HTTPError) as error:
        for cause in causes(error):
            status = getattr(getattr(cause, "response", None), "status_code", 0)
            if status == 429 or status >= 500:
                raise _Busy(f"The hub answers {status} for {name}. Try again later.") from None
        problem = (
            f"isn't in the cache, and can't be fetched: {first_line(error.__cause__ or error)}.\n"
            "Check the name, the network and HF_HUB_OFFLINE, or give hf:FOLDER"
        )
    except OSError as error:
        raise RunFailure(
            f"Can't store {name}: {first_line(error)}. Name another folder in HF_HOME."
        ) from None
    else:
        return Snapshot(Path(str(fetched)), f"{PREFIX}{repository}@{Path(str(fetched)).name}")
    raise UsageError(f"{name} {problem}.")


def _folder_of(name: str) -> Path | None:
    """As in transformers, a folder here wins over a model of the same name."""
    rest = name.removeprefix(PREFIX)
    is_folder = rest.startswith(("/", ".", "~")) or os.path.isdir(rest)  # noqa: PTH112
    return Path(as_path(rest)) if is_folder else None
