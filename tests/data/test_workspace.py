"""`prepare` works in parts and in its output, and the result is the same whoever does them."""

import json
import operator
import shutil
import signal
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

from drills.bucket import Bucket
from ginrail import RunFailure, UsageError
from ginrail.base import slurm
from ginrail.data import ByteLevelBPE, Characters, Chat, Text
from ginrail.data.formats import parts, workers, workspace
from ginrail.data.loading import stored_arrays
from ginrail.data.preparation import corpus, on_slurm, passages, prepared
from support import forms, samples
from support.commands import command
from support.sandbox import with_no_route_out
from support.servers import ask, start_slurm

TEXTS = samples.sentences(240)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GINRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parts, "LEAST_BYTES", 500)
    monkeypatch.setattr(prepared, "SHARD_BYTES", 4000)
    Path("records").mkdir()
    for n in range(4):  # Each has copies of some of the next one's.
        rows = [("?", x) for x in TEXTS[60 * n : 60 * n + 70]]
        Path(f"records/{n}.jsonl").write_text(forms.json_lines(["prompt", "completion"], rows))


RECORDS = Text("records", 16, text_column="completion", tokenizer=Characters())


def files_in(folder):
    return {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def elsewhere(tasks, size):
    """Each by way of a pickle, and the last first."""
    done = [cloudpickle.dumps(cloudpickle.loads(cloudpickle.dumps(x))()) for x in tasks[::-1]]
    return map(cloudpickle.loads, done[::-1])


@pytest.mark.parametrize("kind", ["records", "bytes", "books", "chats", "tokens", "archive"])
def test_parts_give_the_arrays_of_one_pass_and_leave_the_cache_alone(monkeypatch, kind):
    monkeypatch.setattr(corpus, "_PIECE_BYTES", 70)
    monkeypatch.setattr(passages, "LONG", 1000)
    monkeypatch.setattr(parts, "HASHED_BYTES", 5000)
    Path("books").mkdir()
    Path("books/a.txt").write_text("\n".join(TEXTS[:100]) + "é日😀" * 200)
    Path("books/b.txt").write_text("\n<|endoftext|>\n".join(TEXTS[100:]))
    Path("books/c.txt").touch()
    np.arange(300, 9000, dtype=np.uint16).tofile("tokens.bin")
    data = {
        "records": RECORDS,
        "bytes": Text("books", 16),
        "books": Text("books", 16, tokenizer=ByteLevelBPE(300)),
        "chats": Chat("records", 128),
        "tokens": Text("tokens.bin", 16),
        "archive": replace(RECORDS, path=shutil.make_archive("all", "zip", "records")),
    }[kind]
    counts = []
    prepared.prepare(data, "out", lambda x, size: counts.append(len(x)) or elsewhere(x, size))
    assert (
        max(counts) > 2 and not Path("cache").exists() and not Path("out", workspace.NAME).exists()
    )

    found, expected = prepared.read(replace(data, path="out"), {}), data._to_arrays({}).indexed()
    np.testing.assert_equal(
        *({k: np.asarray(x) for k, x in y.arrays.items()} for y in (found, expected))
    )
    told = operator.attrgetter("fingerprint", "facts", "artifacts", "findings.details")
    assert told(found) == told(expected)
    assert [x[:3] for x in found.extents] == [x[:3] for x in expected.extents]


def test_a_long_text_s_fingerprint_sees_each_block_and_a_stored_run_keeps_its_own(monkeypatch):
    def fingerprint(name, last, **options):
        Path(name).write_text("Some text. " * 100 + last)
        return Text(name, 8, **options).load().fingerprint

    whole = fingerprint("a", "x")
    monkeypatch.setattr(parts, "HASHED_BYTES", 300)
    assert fingerprint("b", "x", legacy=True) == whole
    assert fingerprint("c", "x") == fingerprint("d", "x") not in (whole, fingerprint("e", "y"))


@pytest.mark.parametrize("killed_at", [4, 10])
def test_it_goes_on_from_the_parts_that_were_finished(killed_at):
    def counted(tasks, size):
        for task in tasks:
            if len(done) == killed_at and not Path("clean").exists():
                raise KeyboardInterrupt
            done.append(task.args[1].func.__name__)
            yield task()

    done = []
    with pytest.raises(KeyboardInterrupt):
        prepared.prepare(RECORDS, "out", counted)
    with pytest.raises(UsageError, match="isn't complete"):
        replace(RECORDS, path="out").load()
    first, done = done, []
    Path("clean").mkdir()
    prepared.prepare(RECORDS, "out", counted)
    second, done = done, []
    prepared.prepare(RECORDS, "clean", counted)
    assert files_in("out") == files_in("clean")
    assert (first + second).count("cached") == done.count("cached") > 8


def test_a_folder_with_other_data_is_left_as_it_was():
    prepared.prepare(RECORDS, "out")
    before = files_in("out")
    with pytest.raises(UsageError, match="other data"):
        prepared.prepare(replace(RECORDS, path="records/1.jsonl"), "out")
    assert files_in("out") == before and not Path("out", workspace.NAME).exists()


@pytest.mark.slow
@pytest.mark.release
def test_its_memory_holds_no_text(monkeypatch):
    monkeypatch.setattr(parts, "LEAST_BYTES", 2**20)
    monkeypatch.setattr(prepared, "SHARD_BYTES", 2**26)
    monkeypatch.setattr(stored_arrays, "_PASS_BYTES", 2**16)
    monkeypatch.setattr(workers, "BYTES_PER_WORKER", 2**30)

    def peak(count):
        texts = ((f"{n} " * 2000,) for n in range(1000, 1000 + count))
        Path(f"{count}.jsonl").write_text(forms.json_lines(["text"], texts))
        tracemalloc.start()
        try:
            size = prepared.prepare(Text(f"{count}.jsonl"), str(count))["bytes"]
            return size, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, small, large = map(peak, [9, 300, 700])  # The first imports what is needed.
    more_text, more_memory = np.subtract(large, small)
    assert more_memory < more_text / 10


class Cluster:
    """Stands in for `Slurm`. Each job's function runs at once, or else it has the next `end`."""

    folder = Path()

    def __init__(self, *ends):
        self.ends, self.sizes = list(ends), []

    def submit(self, noted, function, tasks, size):
        self.sizes.append(len(tasks))
        end = self.ends.pop(0) if self.ends else "COMPLETED"
        lease = SimpleNamespace(holds=lambda: True)
        result = function(tasks, size, lease) if end == "COMPLETED" else None
        return SimpleNamespace(
            end=lambda: end, results=lambda: [result], number=7, log="7.err", stop=int
        )


def test_a_job_that_is_warned_or_preempted_hands_on_what_it_has_left(monkeypatch):
    def task(number):
        if number == 2 and not warned:
            warned.append(number)
            signal.raise_signal(signal.SIGUSR2)
        return number

    monkeypatch.setattr("ginrail.base.signals._has_abandoned", SimpleNamespace(set=int))
    warned, cluster = [], Cluster("COMPLETED", "PREEMPTED")
    tasks = [lambda n=n: task(n) for n in range(6)]
    assert list(on_slurm.OnSlurm(cluster, 2)(tasks, 0)) == list(range(6))
    assert sorted(cluster.sizes) == [2, 3, 3, 3]


@pytest.mark.parametrize(
    ("ends", "kind", "message"),
    [
        (["OUT_OF_MEMORY"], RunFailure, "see 7.err"),
        (["TIMEOUT"] * 3, RunFailure, "Raise the `time`"),
        ([], UsageError, r"3\.jsonl:1: There is no column"),
    ],
)
def test_a_job_s_failure_is_told(ends, kind, message):
    Path("records/3.jsonl").write_text(json.dumps({"other": "x"}))
    with pytest.raises(kind, match=message):
        prepared.prepare(RECORDS, "out", on_slurm.OnSlurm(Cluster(*ends), 1))


FLAGS = (
    "prepare",
    "--config=reformer_tiny.gin",
    "--data=records",
    "--gin.Text.text_column='completion'",
)


@pytest.mark.slow
@with_no_route_out
def test_slurm_gives_the_same_bytes(monkeypatch):
    start_slurm(Path(tempfile.mkdtemp()), monkeypatch)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.2)
    flags = *FLAGS, "--gin.Text.tokenizer=@Characters()"
    on_it = "--executor=slurm", "--workers=2", "--output=out"
    assert "Write it as" in command(*flags, *on_it, "--slurm=[1]", status=2).stderr
    command(*flags, *on_it, "--slurm={partition: main, time: 10}")
    command(*flags, "--output=here")
    # Two each to read, to look for copies, to tokenise and to write.
    assert len(ask("squeue", "-h", "-t", "all").splitlines()) == 8
    assert files_in("out") == files_in("here") and not Path("cache/data").exists()


@pytest.mark.slow
@with_no_route_out
def test_processes_work_in_a_bucket_and_go_on_after_a_kill(monkeypatch):
    import fsspec.config

    bucket = Bucket()
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    fsspec.config.set_conf_env(fsspec.config.conf)

    def interrupted(tasks, size):
        if rounds:
            raise KeyboardInterrupt
        rounds.append(tasks)
        return workers.results(lambda: operator.call, tasks, 2)

    rounds = []
    with pytest.raises(KeyboardInterrupt):
        prepared.prepare(RECORDS, "gs://bucket/out", interrupted)
    with pytest.raises(UsageError, match="isn't complete"):
        replace(RECORDS, path="gs://bucket/out").load()
    with monkeypatch.context() as patch:
        patch.setattr("ginrail.data.formats.records.tables.rows", None)  # The files were read.
        prepared.prepare(RECORDS, "gs://bucket/out")
    prepared.prepare(RECORDS, "here")
    found = {Path(name).relative_to("out"): bucket.get(name) for name in bucket.names()}
    assert found == files_in("here") and not Path("cache").exists()
