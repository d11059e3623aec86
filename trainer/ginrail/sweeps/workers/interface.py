"""What a sweep needs of the place where its trials train."""

from typing import Protocol

from ginrail.sweeps.workers.messages import End, Request


class Job(Protocol):
    def end(self) -> End | None:
        """None while it runs."""

    def stop(self) -> None:
        """Asks it to save and end."""


class Executor(Protocol):
    def start(self, request: Request, worker: int) -> Job: ...

    def wait(self, seconds: float) -> None:
        """Or less, if a job may have ended."""
