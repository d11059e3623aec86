"""Letting TFDS download, but not back off for minutes where there is no network."""

import logging
import sys
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ginrail.background import started
from ginrail.data.lazy_tensorflow import tensorflow_datasets
from ginrail.errors import UsageError, first_line

# For a server's first byte. The rest may take any time.
ANSWER_SECONDS = 5


def prepare(builder: Any) -> None:
    from requests.adapters import HTTPAdapter

    send = HTTPAdapter.send

    def send_in_time(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return started(lambda: send(adapter, request, *args, **kwargs)).result(ANSWER_SECONDS)
        except TimeoutError:
            host = urlsplit(request.url).hostname
            raise ConnectionError(f"{host} gave no answer in {ANSWER_SECONDS} s") from None

    logging.getLogger("urllib3").setLevel(logging.ERROR)  # It warns of each retry.
    if not sys.stderr.isatty():
        tensorflow_datasets().disable_progress_bar()
    try:
        # TFDS has no setting for a time-out, or for its ten retries.
        with mock.patch.object(HTTPAdapter, "send", send_in_time):
            builder.download_and_prepare()
    except Exception as error:
        raise UsageError(
            f"TFDS couldn't prepare '{builder.name}': {first_line(error)}.\n"
            "Check the network, or give --data a folder where it is prepared."
        ) from None
