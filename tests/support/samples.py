"""Small made-up data sets, in the formats that users bring."""

import gzip
import struct

import numpy as np

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(count)]


def images(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(1, 256, (count, 8, 12), np.uint8), rng.integers(
        6, size=count, dtype=np.uint8
    )


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes()))


def write_all(root):
    """Makes text.txt, and the folders parallel, labelled and idx."""
    for name in ("parallel", "labelled", "idx"):
        (root / name).mkdir()
    (root / "text.txt").write_text("\n".join(sentences(300)))
    for split, count, seed in [("train", 100, 0), ("test", 20, 1)]:
        lines = sentences(count, seed)
        (root / f"parallel/{split}.en").write_text("\n".join(lines))
        (root / f"parallel/{split}.de.gz").write_bytes(
            gzip.compress("\n".join(lines).upper().encode())
        )
        (root / f"labelled/{split}.txt").write_text("".join(f"{len(s) % 6} {s}\n" for s in lines))
        for name, array in zip(["images-idx3", "labels-idx1"], images(count, seed), strict=True):
            write_idx(root / f"idx/{split.replace('test', 't10k')}-{name}-ubyte.gz", array)
    return root
