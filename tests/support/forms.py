"""Each form of file that docs/data.md lists, and the data set that reads it."""

import csv
import gzip
import io
import json
import unicodedata

import numpy as np
from PIL import Image

from ginrail.data import (
    Arrays,
    Characters,
    Copy,
    Duplication,
    Images,
    LabelledText,
    Mixture,
    ParallelText,
    Pipeline,
    SentencePiece,
    Text,
)
from support.samples import write_idx

LINES = [f"Le café n° {n} coûte {n % 7} €, déjà payé." for n in range(40)]
TEXT = "\n".join(LINES) + "\n"
NAMED = [(line, ["cher", "donné"][n % 2]) for n, line in enumerate(LINES)]
PAIRS = [(f"Coffee number {n}.", line) for n, line in enumerate(LINES)]
PIXELS = (np.arange(20 * 4 * 6).reshape(20, 4, 6) * 7 % 256).astype(np.uint8)
CLASSES = np.arange(20, dtype=np.uint8) % 3


def table(header, rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def json_lines(header, rows):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)


def written(root):
    """Writes the files, and returns the data sets by the name of their form."""

    def file(name, content):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(root / name.partition("/")[0])

    forms = _texts(file) | _sentences(file) | _images(root)
    mixed = [forms["text in utf-8"], forms["text in a folder"]]
    return forms | {
        "mixture": Mixture(mixed, [3, 1]),
        "duplication": Duplication(8),
        "copy": Copy(2, 3, 4),
        "arrays": Arrays((PIXELS, CLASSES), (PIXELS[:3], CLASSES[:3])),
    }


def _texts(file):
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    paths = {f"in {name}": file(f"{name}.txt", TEXT.encode(name)) for name in encodings}
    records = [[line] for line in LINES]
    for name in (".hidden", "Thumbs.db", "a.txt~", "__MACOSX/a.txt", "__pycache__/a.pyc"):
        file(f"folder/{name}", b"\0\1")
    file("folder/b.txt", TEXT.upper())
    file("splits/wiki.valid.txt", TEXT[:200])
    paths |= {
        "with CRLF": file("crlf.txt", TEXT.replace("\n", "\r\n")),
        "with CR": file("cr.txt", TEXT.replace("\n", "\r")),
        "with no last break": file("bare.txt", TEXT.rstrip()),
        "with many last breaks": file("breaks.txt", TEXT + "\n\n\n"),
        "with loose accents": file("nfd.txt", unicodedata.normalize("NFD", TEXT)),
        "gzipped": file("text.txt.gz", gzip.compress(TEXT.encode())),
        "in a folder": file("folder/a.txt", TEXT),
        "in splits": file("splits/wiki.train.txt", TEXT),
        "in JSON Lines": file("text.jsonl", json_lines(["text"], records)),
        "in CSV": file("text.csv", table(["text"], records)),
        "in TSV": file("text.tsv", table(["text", "label"], NAMED, "\t")),
    }
    paths["by a glob"] = paths["in a folder"] + "/*.txt"
    plain, russian = paths["in utf-8"], file("cp1251.txt", ("Привет, мир\n" * 9).encode("cp1251"))
    return {f"text {name}": Text(path, 8) for name, path in paths.items()} | {
        "text in a named encoding": Text(russian, 8, encoding="cp1251"),
        "text as raw bytes": Text(paths["with CRLF"], 8, raw=True),
        "text with an eval_path": Text(plain, 8, eval_path=paths["in a folder"]),
        "text with an eval_split": Text(paths["in splits"], 8, eval_split="train[90%:]"),
        "text packed": Text(paths["in JSON Lines"], 8, pack=True),
        "text as characters": Text(plain, 8, tokenizer=Characters(20), max_unknown=1),
        "text as pieces": Text(plain, 8, tokenizer=SentencePiece(60)),
    }


def _sentences(file):
    header, broken = ["text", "label"], [(f"{a}\nbis", b) for a, b in NAMED]
    file("classes/test.csv", table(header, NAMED[:6]))
    labelled = {
        "commas": file("a.csv", table(header, NAMED)),
        "semicolons": file("b.csv", table(header, NAMED, ";", quoting=csv.QUOTE_ALL)),
        "tabs": file("c.tsv", table(header, NAMED, "\t")),
        "bars": file("d.txt", table(header, NAMED, "|")),
        "quoted breaks": file("e.csv", table(header, broken)),
        "blank rows": file("f.csv", table(header, NAMED).replace("\n", "\n\n")),
        "a title": file("g.csv", "My notes\n\n" + table([" Text", "LABEL "], NAMED)),
        "UTF-16": file("h.csv", table(header, NAMED).encode("utf-16")),
        "JSON Lines": file("i.jsonl.gz", gzip.compress(json_lines(header, NAMED).encode())),
        "numbers": file("j.txt", "".join(f"{n % 3} {line}\n" for n, line in enumerate(LINES))),
        "sorted classes": file("k.csv", table(header, sorted(NAMED, key=lambda row: row[1]))),
        "splits": file("classes/train.csv", table(header, NAMED)),
    }
    for side, lines in zip(["en", "de"], zip(*PAIRS, strict=True), strict=True):
        file(f"sides/train.{side}.gz", gzip.compress("\n".join(lines).encode()))
        sides = file(f"sides/val.{side}", "\n".join(lines[:5]))
    parallel = {
        "two files": sides,
        "a table": file("pairs.tsv", table(["en", "de"], PAIRS, "\t")),
        "JSON Lines": file("pairs.jsonl", json_lines(["en", "de"], PAIRS)),
    }
    return {
        f"{kind.__name__} with {name}": kind(path, tokenizer=Characters())
        for kind, paths in [(LabelledText, labelled), (ParallelText, parallel)]
        for name, path in paths.items()
    }


def _images(root):
    for index, (pixels, label) in enumerate(zip(PIXELS, CLASSES, strict=True)):
        for top in ("pictures", f"split pictures/{'val' if index > 14 else 'train'}"):
            (root / top / "abc"[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / top / "abc"[label] / f"{index}.png")
    (root / "idx").mkdir()
    for split, count in [("train", 20), ("t10k", 5)]:
        write_idx(root / f"idx/{split}-images-idx3-ubyte.gz", PIXELS[:count])
        write_idx(root / f"idx/{split}-labels-idx1-ubyte.gz", CLASSES[:count])
    np.savez(root / "keras.npz", x_train=PIXELS, y_train=CLASSES, x_test=PIXELS, y_test=CLASSES)
    np.savez(root / "long.npz", train_images=PIXELS, train_labels=CLASSES)
    np.savez(root / "short.npz", x=np.float32(PIXELS / 255), y=CLASSES)
    names = ["pictures", "split pictures", "idx", "keras.npz", "long.npz", "short.npz"]
    stretched = Images(str(root / "pictures"), size=(2, 3))
    return {f"images in {name}": Images(str(root / name)) for name in names} | {
        "images stretched": stretched
    }


def of_tensorflow(root, tfds):
    """The forms that need TensorFlow."""
    import tensorflow as tf

    class Pinned(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["cher", "donné"])
            image = tfds.features.Tensor(shape=(4, 6, 1), dtype=np.uint8)
            features = {"text": tfds.features.Text(), "image": image, "label": label}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for n, ((text, label), image) in enumerate(zip(NAMED, PIXELS, strict=False)):
                yield n, {"text": text, "image": image[..., None], "label": label}

    forms = {"tf.data": Pipeline(lambda: tf.data.Dataset.from_tensor_slices((PIXELS, CLASSES)))}
    for form in ("tfrecord", "array_record"):
        Pinned(data_dir=root / form, file_format=form).download_and_prepare()
        path = str(root / form / "pinned")
        forms |= {
            f"text in {form}": Text(path, 8),
            f"a slice of {form}": Text(f"tfds:{path}:train[:50%]", 8, pack=True),
            f"labelled text in {form}": LabelledText(path, tokenizer=Characters()),
            f"images in {form}": Images(path),
        }
    return forms
