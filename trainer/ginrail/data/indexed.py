"""Where data sets written for release 0.1 import these from. New code uses `ginrail.data`."""

from ginrail.data.loading.indexed import Indexed, Rows, fingerprint

__all__ = ["Indexed", "Rows", "fingerprint"]
