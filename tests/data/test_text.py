import gzip
import json

import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Characters, Mixture, Text
from ginrail.data.loading.batches import Position, evaluation_batches, training_batches
from ginrail.data.loading.sources import HostShard
from ginrail.data.tokenizers import Bytes


def targets(source, batch_size=3):
    batches = evaluation_batches(source, "input", HostShard(batch_size), None)
    return bytes(int(t) for batch in batches for t in batch.target[batch.mask > 0])


@pytest.mark.parametrize("seed", range(5))
def test_the_last_tenth_is_held_out_and_each_of_its_bytes_is_predicted_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, seq_len = rng.integers(100, 250), int(rng.integers(1, 30))
    text = bytes(rng.permutation(256)[:size].tolist())
    (tmp_path / "text").write_bytes(text)
    splits, cut = Text(str(tmp_path / "text"), seq_len, raw=True).load(), size * 9 // 10
    assert targets(splits.eval) == text[cut + 1 :]
    batches = training_batches(splits, HostShard(2), seed, Position())
    for _ in range(40):
        batch, _ = next(batches)
        for x, y in zip(batch.inputs[0].tolist(), batch.target.tolist(), strict=True):
            assert x[1:] == y[:-1] and bytes(x[:1] + y) in text[:cut]


def test_a_folder_is_read_in_order_without_hidden_files(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in {"sub/c": "c" * 30, "b": "bb\n", "a": "aa", ".DS_Store": "?"}.items():
        (tmp_path / name).write_text(text)
    assert targets(Text(str(tmp_path), 4).load().whole) == b"a\nbb\n" + b"c" * 30 + b"\n"


def test_the_fingerprint_follows_the_contents_and_not_the_path(tmp_path):
    for name, text in {"a": "x" * 99, "b": "x" * 99, "c": "x" * 50 + "y" + "x" * 48}.items():
        (tmp_path / name).write_text(text)
    a, b, c = (Text(str(tmp_path / name), 4).load().fingerprint for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("x" * 30, "lower --gin.SEQ_LEN")])
def test_too_little_text_is_refused(tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(UsageError, match=message):
        next(training_batches(Text(str(tmp_path / "text"), 64).load(), HostShard(2), 0, Position()))


def test_a_character_that_spans_tokens_is_decoded_whole():
    tokenizer = Bytes()
    assert list(tokenizer.decode(tokenizer.encode("é€"))) == ["é", "€"]


def test_globs_gzip_and_json_lines_give_the_same_text(tmp_path):
    root = tmp_path / "é [old]"
    root.mkdir()
    documents = ["One\ntwo.", "Three é", "four " * 9]
    for index, document in enumerate(documents):
        (root / f"{index}.txt.gz").write_bytes(gzip.compress(document.encode()))
    (root / "all.jsonl").write_text("\n\n".join(json.dumps({"Body": d, "n": 1}) for d in documents))
    expected = "".join(f"{document}\n" for document in documents).encode()[1:]
    for data in (Text(f"{root}/*.gz", 4), Text(f"{root}/all.jsonl", 4, text_column="body")):
        assert targets(data.load().whole) == expected


def test_a_folder_s_own_split_is_held_out_unless_it_is_just_source_code(tmp_path):
    for name in ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw", "README"):
        (tmp_path / name).write_text(name * 5)
    splits = Text(str(tmp_path), 4).load()
    assert targets(splits.eval)[:-1] == (b"wiki.valid.raw" * 5)[1:]
    assert targets(splits.train)[:-1] == (b"wiki.train.raw" * 5)[1:]
    (tmp_path / "model.py").write_text("pass")
    assert b"pass" in targets(Text(str(tmp_path), 4).load().whole)


@pytest.mark.parametrize("tokenizer", [Bytes(), Characters()])
def test_packed_documents_are_numbered_and_no_target_crosses_an_end(tmp_path, tokenizer):
    lengths = np.random.default_rng(0).integers(1, 30, 26)
    documents = [chr(97 + n) * length for n, length in enumerate(lengths)]
    (tmp_path / "d.jsonl").write_text("\n".join(json.dumps({"text": d}) for d in documents))
    splits = Text(str(tmp_path / "d.jsonl"), 24, tokenizer=tokenizer, pack=True).load()
    (end,) = tokenizer.open(splits.kept.get(tokenizer.file_name)).encode("\n")
    batches = [next(training_batches(splits, HostShard(8), 0, Position()))[0]]
    batches += evaluation_batches(splits.eval, splits.input_name, HostShard(1), 1)
    for (tokens, numbers), _, mask in batches:
        ends = tokens == end
        assert (numbers == 1 + ends.cumsum(1) - ends).all() and (mask == ~ends).all()
    assert batches[0].inputs[1].max() > 2


def test_a_mixture_keeps_its_proportions_and_reads_each_source_epoch_by_epoch(tmp_path):
    alphabets = [range(0, 50), range(50, 200), range(200, 256)]
    for index, alphabet in enumerate(alphabets):
        (tmp_path / str(index)).write_bytes(bytes(alphabet))
    sources = [Text(str(tmp_path / str(index)), 1, raw=True) for index in range(3)]
    splits = Mixture(sources, [0.6, 0.1, 0.3]).load()
    batches = training_batches(splits, HostShard(7), 0, Position())
    seen = np.concatenate([next(batches)[0].inputs[0][:, 0] for _ in range(100)])
    for alphabet, weight in zip(alphabets, [0.6, 0.1, 0.3], strict=True):
        is_own = np.isin(seen, alphabet)
        assert np.abs(is_own.cumsum() - weight * np.arange(1, 701)).max() < 2
    first, second = seen[seen < 50][:88].reshape(2, 44).tolist()
    assert sorted(first) == sorted(second) == list(range(44)) and first != second
    each = b"".join(targets(source.load().eval) for source in sources)
    assert sorted(targets(splits.eval)) == sorted(each)
