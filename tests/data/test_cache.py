import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from ginrail import RunFailure
from ginrail.data import Characters, Text, cache, corpus
from ginrail.data.batches import Position, training_batches
from ginrail.data.sources import Share

BUILDER = """
import os, sys, time
import numpy as np
from ginrail.data.cache import cached

def build(append):
    print("built")
    append("x", np.arange(5))
    os._exit(9) if sys.argv[1] == "die" else time.sleep(1)
    append("x", np.arange(5, 9))
    return {}

assert cached("name", 1, build).arrays["x"].tolist() == list(range(9))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GINRAIL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_after_a_killed_build_one_of_several_processes_builds(folder):
    def start(how):
        return subprocess.Popen([sys.executable, "-c", BUILDER, how], stdout=subprocess.PIPE)

    assert start("die").wait() == 9
    processes = [start("live") for _ in range(3)]
    assert sorted(process.communicate()[0] for process in processes) == [b"", b"", b"built\n"]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert not list(folder.rglob("draft"))


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, folder, monkeypatch):
    file, writes, write = tmp_path / "text", [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *both: writes.append(write(*both)))
    file.write_text("abc " * 50)
    data = Text(str(file), 8, tokenizer=Characters())
    first, count = data.load(), len(writes)
    assert data.load().fingerprint == data.load(first.kept).fingerprint and len(writes) == count
    assert isinstance(first.train.tokens, np.memmap)
    # With the same size and time, as `cp -p` leaves them.
    stat = file.stat()
    file.write_text("cba " * 50)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = data.load().fingerprint
    assert second != first.fingerprint and len(list(folder.rglob("index.json"))) == count
    for tokens in folder.rglob("tokens"):
        os.truncate(tokens, 7)
    assert data.load().fingerprint == second


def test_a_sampled_vocabulary_and_short_pieces_give_the_same_tokens(tmp_path, monkeypatch):
    text = "".join(np.random.default_rng(0).choice(list("aé日😀"), 3000)) + "\n"
    (tmp_path / "text").write_text(text)
    monkeypatch.setattr(corpus, "SAMPLE_BYTES", 1000)
    monkeypatch.setattr(corpus, "_PIECE_BYTES", 50)
    splits = Text(str(tmp_path / "text"), 8, tokenizer=Characters()).load()
    vocabulary = Characters().open(splits.kept["characters.json"])
    assert "".join(vocabulary.decode(splits.whole.tokens[:-1])) == text[:-1]


def test_the_heap_does_not_grow_with_the_corpus(tmp_path):
    (tmp_path / "text").write_text("All work and no play.\n" * 3_000_000)
    tracemalloc.start()
    try:
        next(training_batches(Text(str(tmp_path / "text")).load(), Share(8), 0, Position()))
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def test_a_cache_that_cannot_be_written_is_explained(folder):
    folder.write_text("in the way")
    with pytest.raises(RunFailure, match="GINRAIL_CACHE"):
        Text().load()
