"""Reading gin configs, with their mistakes explained. Importing this registers the library."""

from ginrail.config.loading import load_config

__all__ = ["load_config"]
