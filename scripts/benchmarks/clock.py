"""A tracker that notes when each row was logged."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gin


@gin.configurable
class Clock:
    def start(self, folder: str, step: int) -> None:
        self._file = Path(folder, "clock.jsonl").open("w", buffering=1)  # noqa: SIM115
        self.write({"step": step})

    def write(self, row: Mapping[str, Any]) -> None:
        print(json.dumps({**row, "time": time.time()}), file=self._file)
