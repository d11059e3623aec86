"""Letting TFDS download and prepare: once for all hosts, and with the real cause of a failure."""

import contextlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import filelock

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path, is_remote
from ginrail.data.formats.listing import node_at
from ginrail.data.lazy_tensorflow import tensorflow_datasets

# For a server's first byte. The rest may take any time.
ANSWER_SECONDS = 5


def prepare(builder: Any) -> None:
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # It warns of each retry.
    if not sys.stderr.isatty():
        tensorflow_datasets().disable_progress_bar()
    try:
        _require_beam(builder)
        with _locked(builder):
            if not builder.is_prepared():
                _require_a_server(builder)
                builder.download_and_prepare()
    except UsageError:
        raise
    except Exception as error:
        # Where locks cover one node only, the slower host fails to put its copy in place.
        if not builder.is_prepared():
            raise UsageError(
                f"TFDS couldn't prepare '{builder.name}': {_advice_on(error, builder)}, or give "
                "--data a folder where it is prepared."
            ) from None


@contextlib.contextmanager
def _locked(builder: Any) -> Iterator[None]:
    """Of the processes that share the folder, one prepares while the others wait."""
    root = builder.data_dir_root
    with contextlib.ExitStack() as stack:
        if not is_remote(root):
            Path(root).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(NotImplementedError):  # This file system has no locks.
                stack.enter_context(filelock.FileLock(Path(root, f".ginrail-{builder.name}.lock")))
        elif "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            raise UsageError(
                f"'{builder.name}' isn't prepared in {root}, and in a bucket the hosts would "
                "overwrite each other. First run `ginrail check` with this data on one machine."
            )
        yield


def _require_beam(builder: Any) -> None:
    """TFDS would find out only after the download, which may be terabytes."""
    needs_beam = isinstance(builder, tensorflow_datasets().core.BeamBasedBuilder)
    if needs_beam and not importlib.util.find_spec("apache_beam"):
        raise ModuleNotFoundError(name="apache_beam")


def _advice_on(error: Exception, builder: Any) -> str:
    import requests

    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    missing = next((x.name for x in causes if isinstance(x, ImportError) and x.name), "")
    if missing.startswith("apache_beam"):
        return (
            "it is built with Apache Beam, which isn't installed.\n"
            "Run pip install apache-beam and prepare it with `tfds build`"
        )
    if missing:
        return f"it needs the module {missing}.\nInstall that"
    refused = tensorflow_datasets().download.DownloadError
    remote = ConnectionError, TimeoutError, requests.RequestException, refused
    if any(isinstance(x, remote) for x in causes):
        remedy = "Check the network"
    elif isinstance(error, AssertionError) and builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        remedy = "Download its files by hand, as its page in TFDS's catalogue says"
    elif isinstance(error, OSError):
        remedy = "Set TFDS_DATA_DIR to a writable folder with room for it"
    else:
        remedy = "Try `tfds build` for more detail"
    return f"{first_line(error)}.\n{remedy}"


def _require_a_server(builder: Any) -> None:
    """TFDS has no setting for a time-out, or for its ten retries."""
    import requests

    listed = builder.url_infos or {}  # A user's own data set may list none.
    urls = {urlsplit(url).hostname: url for url in listed if url.startswith("http")}
    downloads = node_at(as_path(builder.data_dir_root) / "downloads" / builder.name)
    if not urls or (downloads and any(name.endswith(".INFO") for name in downloads.children())):
        return
    for url in urls.values():
        try:
            requests.head(url, timeout=ANSWER_SECONDS)
        except (requests.ConnectionError, requests.Timeout):
            continue
        return
    raise ConnectionError(f"{next(iter(urls))} gave no answer in {ANSWER_SECONDS} s")
