"""Damaged data is mended or refused, and never trained on."""

import gzip
import http.server
import io
import os
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from ginrail import RunFailure, UsageError
from ginrail.base import hub
from ginrail.data import HostShard, Text
from ginrail.data.formats import cache, compression, files
from ginrail.data.loading import checksums
from ginrail.data.preparation import prepared
from support import samples
from support.toys import toy_trainer

TEXT = "\n".join(samples.sentences(100)).encode()
DAMAGE = {
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "flipped": lambda file: file.write_bytes(b"\xff" + file.read_bytes()[1:]),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-3]),
    "missing": Path.unlink,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GINRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 64)
    Path("text.txt").write_bytes(TEXT)


def targets(splits):
    batches = splits.whole.in_order(HostShard(4), None)
    return np.concatenate([target[features["mask"] != 0] for features, target in batches]).tolist()


@pytest.mark.parametrize("shard_bytes", [500, 10**6])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_prepared_folder_is_checked_as_it_is_read_and_mended(monkeypatch, damage, shard_bytes):
    monkeypatch.setattr(prepared, "SHARD_BYTES", shard_bytes)
    prepared.prepare(Text("text.txt"), "out")
    DAMAGE[damage](max(Path("out").glob("tokens0-*")))
    with pytest.raises(RunFailure, match=r"tokens0-.*Run its `ginrail prepare` again"):
        targets(Text("out", 37).load())
    prepared.prepare(Text("text.txt"), "out")
    assert bytes(targets(Text("out", 37).load())).startswith(TEXT[1:])


def test_one_shard_can_t_stand_in_for_another(monkeypatch):
    monkeypatch.setattr(prepared, "SHARD_BYTES", 500)
    prepared.prepare(Text("text.txt"), "out")
    shutil.copy("out/tokens0-00000", "out/tokens0-00001")
    with pytest.raises(RunFailure, match="tokens0-00001 is damaged"):
        targets(Text("out", 37).load())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_is_rebuilt(damage):
    Text("text.txt").load()
    for file in Path("cache").rglob("tokens"):
        stat = file.stat()
        DAMAGE[damage](file)
        if file.exists():  # A failing disk changes no timestamp.
            os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert bytes(targets(Text("text.txt", 37).load())).startswith(TEXT[1:])


@pytest.mark.parametrize("damage", ["zeroed", "flipped", "cut"])
def test_a_cache_entry_that_is_damaged_under_a_run_stops_it_and_is_rebuilt(damage):
    splits = Text("text.txt", 37).load()
    DAMAGE[damage](file := next(Path("cache").rglob("tokens")))
    with pytest.raises(RunFailure, match="Run the same command again"):
        targets(splits)
    # Of a long entry, a start checks only some blocks.
    assert not file.with_name("index.json").exists()
    assert bytes(targets(Text("text.txt", 37).load())).startswith(TEXT[1:])


def test_a_run_outlives_its_cache():
    splits = Text("text.txt", 37).load()
    shutil.rmtree("cache")
    assert bytes(targets(splits)).startswith(TEXT[1:])


@pytest.mark.parametrize("size", [5, 8, 21])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_draft_goes_on_from_within_a_block_unless_it_is_damaged(size, is_damaged):
    done = []

    def build(draft):
        for step in draft.steps(range(4)):
            draft.append("rows", np.arange(step * size, (step + 1) * size))
            done.append(step)
            if done == [0, 1, 2]:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("name", 1, build)
    if is_damaged:
        DAMAGE["flipped"](next(Path("cache").rglob("rows")))
    assert cache.cached("name", 1, build).loaded()["rows"].tolist() == list(range(4 * size))
    assert done[3:] == ([0, 1, 2, 3] if is_damaged else [2, 3])


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_token_file_that_changes_under_a_run_gives_no_more_batches(damage):
    np.arange(300, 900, dtype=np.uint16).tofile("tokens.bin")
    splits = Text("tokens.bin", 37).load()
    Path("tokens.bin").chmod(0o600)
    assert targets(splits) == list(range(301, 900))
    DAMAGE[damage](Path("tokens.bin"))
    with pytest.raises(RunFailure, match=r"tokens\.bin"):
        next(splits.train.in_order(HostShard(4), None))


@pytest.mark.parametrize("encoded", [lambda x: x, pa.Array.dictionary_encode])
def test_a_small_parquet_file_can_t_fill_the_disk(monkeypatch, encoded):
    monkeypatch.setattr(compression, "FREE_BYTES", 2**16)
    parquet.write_table(pa.table({"text": encoded(pa.array(["x" * 200] * 2000))}), "a.parquet")
    with pytest.raises(UsageError, match="expands to over"):
        Text("a.parquet").load()


def test_frozen_weights_that_are_deleted_under_a_run_are_saved_again(tmp_path):
    trainer = toy_trainer(tmp_path / "run", frozen="hidden")
    with trainer.open() as run:
        run.advance(5)
        run.save()
        for checkpoint in tmp_path.glob("run/checkpoints/*"):
            shutil.rmtree(checkpoint)
        expected = run.advance()
    assert toy_trainer(tmp_path / "run", frozen="hidden").evaluate() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("status", "kind", "tries"), [(503, RunFailure, 3), (429, RunFailure, 3), (418, UsageError, 1)]
)
def test_a_busy_hub_is_tried_again_and_its_password_is_never_shown(
    tmp_path, monkeypatch, capfd, status, kind, tries
):
    asked = []

    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.extend([self.path] * ("owner/model" in self.path))
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0))
        monkeypatch.setattr(
            constants, "ENDPOINT", f"http://me:secret@127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(kind) as raised:
            hub.snapshot("hf:owner/model", ["config.json"])
        server.shutdown()
    assert len(asked) == tries and "secret" not in str(raised.value) + capfd.readouterr().err


def tar_of(texts):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, text in texts.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text))
    return out.getvalue()


# A header takes 512 bytes, and so does a short file.
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("a.tar", lambda x: x[:1024]),
        ("a.tar", lambda x: x[:1200]),
        ("a.tar", lambda x: x[:1024] + b"?" + x[1025:]),
        ("a.tar", lambda x: x + x),
        ("a.tgz", lambda x: gzip.compress(x + bytes(2**17), 0).replace(b"second", b"secund")),
    ],
    ids=["cut between files", "cut in a header", "bad header", "joined", "bad checksum"],
)
def test_an_archive_gives_all_its_files_or_none(name, damage):
    whole = tar_of({"a.txt": b"first\n", "b.txt": b"second\n"})
    Path("whole.tar").write_bytes(whole)
    found = map(compression.read_bytes, files.unpacked_at("whole.tar"))
    assert list(found) == [b"first\n", b"second\n"]
    Path(name).write_bytes(damage(whole))
    with pytest.raises(UsageError, match=r"truncated or damaged|CRC check failed"):
        files.unpacked_at(name)
