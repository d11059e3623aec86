"""Sweeps that share a study in PostgreSQL."""

import tempfile
from pathlib import Path

import pytest

from drills.processes import saved_steps
from support.sandbox import with_no_route_out
from support.servers import start_postgres, until
from support.sweeps import RATE, held, sweep, table


@pytest.mark.slow
@with_no_route_out
def test_two_sweeps_share_a_study_in_postgres_and_one_outlives_the_other(home):
    url = "--storage=postgresql://ginrail:s3cr%40t@127.0.0.1/postgres"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as server:
        start_postgres(Path(server), "s3cr@t")
        refused = sweep(
            f"{RATE}: [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]", url.replace("%40t", "-wrong")
        ).ends(2)
        assert "authentication failed" in refused.stderr
        (home / "hold").touch()
        pair = [sweep(None, url, folder=name) for name in ("a", "b")]
        pair[0].wait_until(lambda: len(held()) == 2)
        (home / "hold").unlink()
        for process in pair:
            process.ends(0)
        assert table("a") == table("b") and [row["state"] for row in table("a")] == ["complete"] * 5
        assert sorted(path.name for path in home.glob("[ab]/trials/*")) == [
            f"00{n}" for n in range(5)
        ]

        (home / "hold").touch()
        again = [sweep(None, url, "--study=again", "--trials=2") for _ in range(2)]
        again[0].wait_until(
            lambda: len(held()) == 2 and all(saved_steps(x) for x in home.glob("out/trials/*"))
        )
        again[0].popen.kill()
        until(lambda: len(held()) < 2, held, 10)
        (home / "hold").unlink()
        again[1].ends(0)
        assert [row["state"] for row in table()] == ["complete"] * 2
    said = [(p.stdout + p.stderr).encode() for p in (refused, *pair, *again)]
    written = [file.read_bytes() for file in home.rglob("*") if file.is_file()]
    assert not any(b"s3cr" in content for content in said + written)
