"""Reading labelled images from idx and npz files."""

import io
import math
import zipfile

import numpy as np
from etils import epath

from ginrail.data import files
from ginrail.errors import UsageError, first_line

Labelled = tuple[np.ndarray, np.ndarray]


def read_splits(path: str) -> dict[str, Labelled]:
    """For each split, uint8 or float images [count, height, width, channels] and their classes."""
    found = files.files_at(path)
    splits = _npz(found[0]) if len(found) == 1 and found[0].suffix == ".npz" else _idx_folder(found)
    if "train" not in splits:
        raise UsageError(
            f"{path} has no training images. Give a folder with train-images-idx3-ubyte and "
            "train-labels-idx1-ubyte, an npz file with x_train and y_train, or tfds:NAME."
        )
    return {name: _checked(*pair, f"{path} ({name})") for name, pair in splits.items()}


def _idx_folder(found: list[epath.Path]) -> dict[str, Labelled]:
    splits = {}
    for file in found:
        split, is_images, rest = file.name.partition("-images")
        if is_images:
            labels = files.named(found, f"{split}-labels{rest.replace('idx3', 'idx1')}")
            splits["test" if split == "t10k" else split] = _idx(file), _idx(labels)
    return splits


def _idx(file: epath.Path) -> np.ndarray:
    content = files.read_bytes(file)
    if content[:3] == b"\0\0\x08" and len(content) > 3 and len(content) >= 4 + 4 * content[3]:
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) == math.prod(shape):
            return values.reshape(shape)
    raise UsageError(f"{file} is cut short, or is no idx file of bytes. Fetch it again.")


def _npz(file: epath.Path) -> dict[str, Labelled]:
    try:
        arrays = dict(np.load(io.BytesIO(files.read_bytes(file)), allow_pickle=False))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"Can't read {file}: {first_line(error)}. Save plain arrays.") from None
    names = {name[2:]: (name, f"y{name[1:]}") for name in arrays if name.startswith("x_")}
    names.setdefault("train", ("images", "labels") if "images" in arrays else ("x", "y"))
    return {k: (arrays[x], arrays[y]) for k, (x, y) in names.items() if x in arrays and y in arrays}


def _checked(images: np.ndarray, labels: np.ndarray, name: str) -> Labelled:
    if images.ndim not in (3, 4) or labels.size != len(images) or labels.dtype.kind not in "iu":
        raise UsageError(
            f"{name} has images {list(images.shape)} and {labels.size} {labels.dtype} labels. "
            "Give [count, height, width] or [count, height, width, channels], and an integer each."
        )
    return images[..., None] if images.ndim == 3 else images, labels.ravel().astype(np.int32)
