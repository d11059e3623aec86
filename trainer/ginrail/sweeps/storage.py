"""Where the study lives, and the locks by which sweeps on several machines share it."""

import contextlib
import importlib.util
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import optuna
import sqlalchemy
from etils import epath

from ginrail.base.errors import RunFailure, UsageError, first_line
from ginrail.base.paths import is_remote, write_whole

_WHOLE_STUDY = -1
_ERRORS = sqlite3.Error, sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError


class Storage:
    """SQLite in the sweep's folder, which one process holds; or PostgreSQL.

    SQLite works in memory, and its file is replaced whole, as an object in a bucket must be.
    PostgreSQL drops a connection's advisory locks when it dies, so a killed sweep holds nothing.
    """

    def __init__(self, folder: epath.Path, url: str | None, study: str) -> None:
        self.study_name, self._connection = study, None
        self._key = zlib.crc32(study.encode()) >> 1
        self._secrets: list[str] = []
        self._file, self._saved_changes = folder / "study.db", 0
        if url is None:
            with self.guarded(UsageError):
                self._sqlite = _in_memory(self._file)
                pooling = {"creator": lambda: self._sqlite, "poolclass": sqlalchemy.StaticPool}
                self.optuna = optuna.storages.RDBStorage("sqlite:///study.db", pooling)
            return
        address = _postgres(url)
        given = [address.password, address.query.get("password")]
        self._secrets = [form for x in given if x for form in (str(x), quote(str(x), safe=""))]
        # Keepalives let the server notice a machine that has vanished.
        settings = "-c tcp_keepalives_idle=30 -c tcp_keepalives_interval=10"
        options = {"connect_args": {"connect_timeout": 10, "options": settings}}
        with self.guarded(UsageError):
            engine = sqlalchemy.create_engine(address, isolation_level="AUTOCOMMIT", **options)
            self._connection = engine.connect()
            # Two that create Optuna's tables at once would collide.
            self._call("pg_advisory_lock", 0, _WHOLE_STUDY)
            text = address.render_as_string(hide_password=False)
            self.optuna = optuna.storages.RDBStorage(text, options)
            self._call("pg_advisory_unlock", 0, _WHOLE_STUDY)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """After it, all changes so far are durable."""
        self._call("pg_advisory_lock", self._key, _WHOLE_STUDY)
        try:
            yield
        finally:
            self._call("pg_advisory_unlock", self._key, _WHOLE_STUDY)
        if self._connection is None and self._sqlite.total_changes != self._saved_changes:
            write_whole(self._file, self._sqlite.serialize())
            self._saved_changes = self._sqlite.total_changes

    def claim(self, trial: int) -> bool:
        """Whether no other live sweep runs this trial. If so, it is ours from now on."""
        return self._call("pg_try_advisory_lock", self._key, trial)

    def release(self, trial: int) -> None:
        self._call("pg_advisory_unlock", self._key, trial)

    @contextlib.contextmanager
    def guarded(self, kind: type[Exception] = RunFailure) -> Iterator[None]:
        """Tells a database's error briefly, and without the password."""
        try:
            yield
        except _ERRORS as error:
            reason = str(getattr(error, "orig", None) or error.__cause__ or error)
            for secret in self._secrets:
                reason = reason.replace(secret, "***")
            raise kind(
                f"Can't use the sweep's storage: {first_line(Exception(reason))}.\n"
                "Check it, and run the same command again."
            ) from None

    def _call(self, function: str, key: int, number: int) -> bool:
        if self._connection is None:
            return True
        query = sqlalchemy.text(f"SELECT {function}(CAST(:key AS int), CAST(:number AS int))")
        return self._connection.scalar(query, {"key": key, "number": number}) is not False


def _in_memory(file: epath.Path) -> sqlite3.Connection:
    if not is_remote(file) and file.with_name(f"{file.name}-journal").exists():
        # Earlier releases wrote in place. A first read undoes what a kill has cut short.
        with contextlib.closing(sqlite3.connect(Path(file))) as old:
            old.execute("SELECT * FROM sqlite_master")
    memory = sqlite3.connect(":memory:")
    if file.exists() and (content := file.read_bytes()):
        memory.deserialize(content)
    return memory


def _postgres(url: str) -> sqlalchemy.URL:
    try:
        address = sqlalchemy.make_url(url)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        address = None
    # With a bare @ in the password, part of it would show as the host.
    if (
        address is None
        or not address.drivername.startswith("postgres")
        or "@" in (address.host or "")
    ):
        raise UsageError(
            "--storage must be like postgresql://USER@HOST/DATABASE. Put the password in "
            "PGPASSWORD, or in the URL with its special characters escaped."
        )
    if not importlib.util.find_spec("psycopg"):
        raise UsageError("PostgreSQL needs its driver: pip install 'psycopg[binary]'.")
    return address.set(drivername="postgresql+psycopg")
