"""However a file is saved, it gives what a clean one gives. Python's own writers make the files."""

import csv
import gzip
import io
import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from ginrail import UsageError
from ginrail.base.paths import as_path
from ginrail.data import Characters, Images, LabelledText, ParallelText, Text
from ginrail.data.datasets import labels
from ginrail.data.formats import text_files
from ginrail.data.formats.records import tables
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading.batches import evaluation_batches
from ginrail.data.loading.sources import HostShard

PARTS = [
    "a",
    "bc",
    "é",
    "日本",
    "한",
    "😀",
    " ",
    ",",
    ";",
    "\t",
    '"',
    "'",
    "\n",
    "\\",
    "|",
    "label",
]
COLUMNS = {"X.text_column": "text", "X.label_column": "label"}


def phrase(rng, most=9):
    return "x" + "".join(rng.choice(PARTS, rng.integers(most))) + "y"


def saved(rng, text):
    text = unicodedata.normalize(rng.choice(["NFC", "NFD"]), text)
    text = text.rstrip("\n") if rng.random() < 0.5 else text
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))


def everything(splits, source=None):
    (batch,) = evaluation_batches(source or splits.whole, splits.input_name, HostShard(100), None)
    return batch.inputs[0][batch.mask > 0], batch.target[batch.mask > 0]


@pytest.mark.parametrize("seed", range(30))
def test_text_is_the_same_in_any_form_and_at_any_block_size(tmp_path, seed):
    rng = np.random.default_rng(seed)
    text = phrase(rng, 200)
    (tmp_path / "t").write_bytes(saved(rng, text))
    reader = TextReader("X")
    assert "".join(reader.chunks(as_path(tmp_path / "t"), int(rng.integers(4, 20)))) == text
    assert not reader.notes


@pytest.mark.parametrize("seed", range(60))
def test_a_table_is_the_same_however_it_is_saved(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = [(phrase(rng), str(rng.choice(["0", "no way"]))) for _ in range(rng.integers(1, 9))]
    header = [str(rng.choice(x)) for x in (["text", " Text", "TEXT "], ["label", "Label "], ["id"])]
    order, out = rng.permutation(3), io.StringIO()
    kind, delimiter = [("csv", ","), ("CSV", ";"), ("tsv", "\t"), ("txt", "|"), ("jsonl", "")][
        seed % 5
    ]
    if delimiter:
        out.write(rng.choice(["", "My texts, with a label\n\n", f"sep={delimiter}\n"]))
        quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", quoting=quoting)
        writer.writerow([header[i] for i in order])
    for row in rows:
        if delimiter:
            writer.writerow([(*row, 7)[i] for i in order])
        else:
            print(json.dumps(dict(zip(header, row, strict=False)), ensure_ascii=seed % 2), file=out)
        out.write(rng.choice(["", "", "\n", f"{delimiter * 2}\n"]))
    file, content = tmp_path / f"t.{kind}{'.gz' * (seed % 3 == 0)}", saved(rng, out.getvalue())
    file.write_bytes(gzip.compress(content) if seed % 3 == 0 else content)
    assert [row.values for row in tables.rows(as_path(file), COLUMNS, TextReader("X"))] == rows


def test_a_quote_is_a_character_in_a_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "t.tsv").write_text('text\tlabel\n"Oh\t1\nno" she said\t0\n')
    found = tables.rows(as_path(tmp_path / "t.tsv"), COLUMNS, TextReader("X"))
    assert [row.values for row in found] == [('"Oh', "1"), ('no" she said', "0")]


def test_a_guess_is_told_and_a_binding_overrides_it(tmp_path):
    encoding, text = "cp1252", "Le café coûte 3 €, déjà payé.\n" * 9
    (tmp_path / "clean").write_text(text)
    (tmp_path / "old").write_text(text, encoding)
    clean, guessed = (Text(str(tmp_path / name), 4).load() for name in ("clean", "old"))
    cached = Text(str(tmp_path / "old"), 4).load()
    told = Text(str(tmp_path / "old"), 4, encoding=encoding).load()
    assert clean.fingerprint == guessed.fingerprint == told.fingerprint and not told.notes
    assert encoding in cached.notes[0] and "Text.encoding" in cached.notes[0]


def test_names_are_numbered_once_and_a_sorted_file_holds_out_every_class(tmp_path):
    rows = [f"{name} {n},{name}" for name in ("spam", "ham") for n in range(10)]
    (tmp_path / "a.csv").write_text("\n".join(["body,kind", *rows]))
    (tmp_path / "b.csv").write_text("body,kind\nhello,spam\nhi,spam")
    first, other = (
        LabelledText(str(tmp_path / name), None, "body", "kind", Characters())
        for name in ("a.csv", "b.csv")
    )
    splits = first.load()
    assert labels.names_in(splits.kept) == ["ham", "spam"]
    assert everything(splits, splits.eval)[1].tolist() == [1, 0]
    assert everything(other.load(splits.kept))[1].tolist() == [1, 1]
    (tmp_path / "b.csv").write_text("body,kind\nhello,spam\nhi,Spamm")
    with pytest.raises(UsageError, match=r"b\.csv:3: .* Did you mean 'spam'"):
        other.load(splits.kept)


def test_parallel_files_and_a_table_give_the_same_pairs(tmp_path):
    pairs = [(f"one {n}", f"eins, {n}") for n in range(20)]
    (tmp_path / "two").mkdir()
    (tmp_path / "two/news.EN").write_text("\n\n".join(a for a, _ in pairs), "utf-16")
    (tmp_path / "two/news.de").write_text("".join(f"{b}\r\n" for _, b in pairs) + "\n\n")
    (tmp_path / "t.tsv").write_text("\n".join(map("\t".join, [("en", "de"), *pairs])))
    a, b = (ParallelText(str(tmp_path / x), tokenizer=Characters()) for x in ("two", "t.tsv"))
    assert a.load().fingerprint == b.load().fingerprint
    assert set() < set(a.held_out_pairs()) < set(pairs)


def pictures(root, splits=("",)):
    rng = np.random.default_rng(0)
    for split in splits:
        images = rng.integers(256, size=(20, 6, 4, 3), dtype=np.uint8)
        for index, image in enumerate(images):
            folder = root / split / ["été", "train"][index // 10]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index:02}.{['png', 'BMP'][index % 2]}")
            (folder / ".DS_Store").write_text("?")
            (folder / f"._{index}.png").write_text("?")
    return images


def test_a_folder_for_each_class_gives_its_pixels(tmp_path):
    images = pictures(tmp_path)
    splits = Images(str(tmp_path)).load()
    x, y = everything(splits)
    assert labels.names_in(splits.kept) == ["train", "été"] and y.tolist() == [0] * 10 + [1] * 10
    np.testing.assert_allclose(x, np.roll(images, 10, 0) / 255, rtol=1e-6)
    assert everything(splits, splits.eval)[1].tolist() == [0, 1]
    Image.new("L", (9, 9), 51).save(tmp_path / "été/grey.jpg")
    with pytest.raises(UsageError, match=r"grey\.jpg differs in size .* Images\.size = \[6, 4\]"):
        Images(str(tmp_path)).load()
    x, _ = everything(Images(str(tmp_path), size=(6, 4)).load())
    np.testing.assert_allclose(x[-1], np.full((6, 4, 3), 0.2), atol=0.01)


def test_image_folders_can_have_splits_and_a_corrupt_image_is_named(tmp_path):
    pictures(tmp_path, ["Training", "val"])
    assert "20 images and 20 held out (validation)" in Images(str(tmp_path)).load().description
    file = tmp_path / "val/été/04.png"
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(UsageError, match=r"Can't read the image .*val/été/04\.png"):
        Images(str(tmp_path)).load()


def test_a_folder_inside_a_class_is_no_class(tmp_path):
    for n, folder in enumerate(["cat", "cat/more", "dog", "dog/more"] * 3):
        (tmp_path / folder).mkdir(exist_ok=True)
        Image.new("L", (2, 2), n).save(tmp_path / folder / f"{n}.png")
    with pytest.raises(UsageError, match="cat has both files and the folder cat/more"):
        Images(str(tmp_path)).load()


def test_splits_whose_pixels_are_on_different_scales_are_refused(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(30, 4, 4), dtype=np.uint8)

    def loaded(train, test):
        y = np.arange(30) % 2
        np.savez(tmp_path / "a.npz", x_train=train, y_train=y[:20], x_test=test, y_test=y[20:])
        return Images(str(tmp_path / "a.npz")).load()

    train, test = x[:20], x[20:]
    splits = loaded(train, test / 255)
    np.testing.assert_allclose(everything(splits, splits.test)[0][..., 0], test / 255, rtol=1e-6)
    for pair in [(train / 255, test), (train / 255, test / 1), (train, test / 1)]:
        with pytest.raises(UsageError, match="one type and scale"):
            loaded(*pair)


@pytest.mark.parametrize("token_type", ["uint16", "uint32"])
def test_tokens_of_64_bits_are_not_read_as_twice_as_many(tmp_path, token_type):
    np.arange(100, dtype=np.int64).tofile(tmp_path / "a.bin")
    with pytest.raises(UsageError, match="64 bits"):
        Text(str(tmp_path / "a.bin"), 8, token_type=token_type).load()
    np.arange(100, dtype=token_type).tofile(tmp_path / "a.bin")
    splits = Text(str(tmp_path / "a.bin"), 8, token_type=token_type).load()
    assert np.asarray(splits.whole.tokens).tolist() == list(range(100))


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    class Bomb:
        def __reduce__(self):
            return (tmp_path / "exploded").touch, ()

    np.savez(tmp_path / "a.npz", x=np.array([Bomb()]), y=[0])
    with pytest.raises(UsageError, match="Save plain arrays"):
        Images(str(tmp_path / "a.npz")).load()
    assert not (tmp_path / "exploded").exists()


@pytest.mark.parametrize(
    ("kind", "name", "content", "message"),
    [
        (LabelledText, "a.csv", "", r"a\.csv:1: The data is empty"),
        (LabelledText, "a.csv", "text,label\n\n", r"a\.csv:1: The data is empty"),
        (LabelledText, "a.csv", "Title\ntext;labels\na;1", r":2: .*'labels'\? Set .*label_column"),
        (LabelledText, "a.csv", "text,label,Text\na,1,b", ":1: Two columns"),
        (LabelledText, "a.csv", 'text,label\n"a\nb",1\nc,d,1', ":4: This row has 3"),
        (LabelledText, "a.csv", 'text,label\na,1\n"b,1\nc,0', ":3: A quote"),
        (LabelledText, "a.csv", "text,label\na,1\nb,", ":3: The label is empty"),
        (LabelledText, "a.csv", "text,label\n" + "a,1\n" * 20 + "b,?", r":22: The label is '\?'"),
        (LabelledText, "a.csv", 'text,label\n"' + "a\n" * 600, ":2: This record has over"),
        (Text, "a.jsonl", '{"text": "a"}\n{"text": "b"', ":2: .*one whole JSON object"),
        (Text, "a.jsonl", '{"text": "a"}\n{"txt": "b"}', ":2: There is no column 'text'"),
        (LabelledText, "a.csv", "text,label\n,1\n,0", ":2: 'text' is empty throughout"),
        (Text, "a.jsonl", '{"text": null}', ":1: 'text' is null"),
        (Text, "a.jsonl", "[" * 900, ":1: .*one whole JSON object"),
        (Text, "a.jsonl", "\n" + "a" * 2000, ":2: This record has over"),
        (Text, "a.txt", "one\n\0\0\0\0\1", ":2: This is binary.*Text.raw"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, monkeypatch, kind, name, content, message):
    monkeypatch.setattr(text_files, "MAX_RECORD", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        kind(str(tmp_path / name)).load()
