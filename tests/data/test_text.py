import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Text
from ginrail.data.batches import Position, evaluation_batches, training_batches
from ginrail.data.sources import Share
from ginrail.data.tokenizers import Bytes


def targets(source, batch_size=3):
    batches = evaluation_batches(source, "input", Share(batch_size), None)
    return bytes(int(t) for batch in batches for t in batch.target[batch.mask > 0])


@pytest.mark.parametrize("seed", range(5))
def test_the_last_tenth_is_held_out_and_each_of_its_bytes_is_predicted_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size, seq_len = rng.integers(100, 250), int(rng.integers(1, 30))
    text = bytes(rng.permutation(256)[:size].tolist())
    (tmp_path / "text").write_bytes(text)
    splits, cut = Text(str(tmp_path / "text"), seq_len).load(), size * 9 // 10
    assert targets(splits.eval) == text[cut + 1 :]
    batches = training_batches(splits, Share(2), seed, Position())
    for _ in range(40):
        batch, _ = next(batches)
        for x, y in zip(batch.inputs[0].tolist(), batch.target.tolist(), strict=True):
            assert x[1:] == y[:-1] and bytes(x[:1] + y) in text[:cut]


def test_a_folder_is_read_in_order_without_hidden_files(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in {"sub/c": "c" * 30, "b": "bb\n", "a": "aa", ".DS_Store": "?"}.items():
        (tmp_path / name).write_text(text)
    assert targets(Text(str(tmp_path), 4).load().whole) == b"a\nbb\n" + b"c" * 30


def test_the_fingerprint_follows_the_contents_and_not_the_path(tmp_path):
    for name, text in {"a": "x" * 99, "b": "x" * 99, "c": "x" * 50 + "y" + "x" * 48}.items():
        (tmp_path / name).write_text(text)
    a, b, c = (Text(str(tmp_path / name), 4).load().fingerprint for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("x" * 30, "lower --gin.SEQ_LEN")])
def test_too_little_text_is_refused(tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(UsageError, match=message):
        next(training_batches(Text(str(tmp_path / "text"), 64).load(), Share(2), 0, Position()))


def test_a_character_that_spans_tokens_is_decoded_whole():
    tokenizer = Bytes()
    assert list(tokenizer.decode(tokenizer.encode("é€"))) == ["é", "€"]
