"""Where data sets written for release 0.1 import these from. New code uses `ginrail.data`."""

from ginrail.data.interface import Data
from ginrail.data.loading.sources import HostShard as Share
from ginrail.data.loading.sources import Source, Splits
from ginrail.data.loading.sources import ValueRange as Extent

__all__ = ["Data", "Extent", "Share", "Source", "Splits"]
