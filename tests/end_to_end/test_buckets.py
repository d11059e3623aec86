import json
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from drills.processes import FAULTY, Process, losses, train, train_on_hosts, trainer
from support.sandbox import with_no_route_out

pytestmark = pytest.mark.slow
URL = "http://127.0.0.1:9023"
ENV = {
    "STORAGE_EMULATOR_HOST": URL,
    "TENSORSTORE_GCS_HTTP_URL": URL,
    "TENSORSTORE_GCS_BACKEND": "gcs",
    # Finding no credentials, TensorStore asks a metadata server before it goes on without any.
    "GCE_METADATA_ROOT": "127.0.0.1:9023",
    "FSSPEC_GS": '{"token": "anon"}',
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
TEXT = b"The quick brown fox jumps over the lazy dog.\n" * 400


def call(path, data=None):
    with urllib.request.urlopen(f"{URL}/{path}", data) as response:
        return response.read()


def put(name, content):
    call(f"upload/storage/v1/b/bucket/o?uploadType=media&name={name}", content)


def get(name):
    return call(f"storage/v1/b/bucket/o/{urllib.parse.quote(name, safe='')}?alt=media")


def names():
    return {item["name"] for item in json.loads(call("storage/v1/b/bucket/o"))["items"]}


@with_no_route_out
def test_a_run_lives_in_a_bucket(tmp_path):
    subprocess.Popen(
        [sys.executable, Path(__file__).parents[1] / "support/bucket_server.py", "9023"]
    )
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", 9023)) == 0:
                break
        time.sleep(0.1)
    put("text/fox.txt", TEXT)
    (tmp_path / "fox.txt").write_bytes(TEXT)
    flags = [FAULTY, *trainer(steps=30, checkpoint_every=5, keep_checkpoints=2)]
    train(tmp_path / "local", *flags, f"--data={tmp_path / 'fox.txt'}").ends(0)

    run, flags = "gs://bucket/run", [*flags, "--data=gs://bucket/text"]
    for host in train_on_hosts(run, *flags, envs=[ENV, ENV | {"FAULT": "SIGTERM@7"}]):
        host.ends(75)
    live = train(run, *flags, env=ENV | {"FAULT": "sleep600@22"})
    live.wait_until(lambda: live.stdout and "run/checkpoints/20/commit_success.txt" in names())
    assert "is in use" in train(run, *flags, env=ENV).ends(2).stderr
    live.popen.kill()
    put("run/checkpoints/20/record/metadata", b"{}")
    put("run/checkpoints/25/half-written", b"?")
    assert "Resuming from step 15" in train(run, *flags, env=ENV).ends(0).stderr

    (tmp_path / "metrics.jsonl").write_bytes(get("run/metrics.jsonl"))
    expected = losses(tmp_path / "local")
    assert losses(tmp_path) == [(step, pytest.approx(loss, abs=1e-3)) for step, loss in expected]
    aside = "run/checkpoints/set_aside"
    assert {f"{aside}/20/record/metadata", f"{aside}/25/half-written", "run/run.json"} <= names()
    assert {name.split("/")[2] for name in names() if "/checkpoints/" in name} == {
        "25",
        "30",
        "set_aside",
    }
    assert sum(name.startswith("run/tensorboard/events") for name in names()) == 3
    assert json.loads(Process("eval", run, "--json", env=ENV).ends(0).stdout)["step"] == 30
