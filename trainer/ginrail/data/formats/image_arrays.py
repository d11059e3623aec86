"""Images and their labels that come as arrays, in idx and npz files."""

import functools
import math
import zipfile
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ginrail.base.errors import UsageError, first_line
from ginrail.data.formats import by_position, compression, files, split_names
from ginrail.data.formats.files import File
from ginrail.data.formats.layout import SplitBy

# Splits whose brightest pixels differ by more than this factor are on different scales.
_MOST_CONTRAST = 50


class RawImages(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    where: str
    files: Sequence[File]


def splits_in(found: list[File], split_by: SplitBy) -> dict[str, RawImages]:
    archives = [file for file in found if files.ending(file) == "npz"]
    return _archives(archives, split_by) if archives else _idx_folder(found, split_by)


def divisor_of(splits: Collection[RawImages]) -> int | None:
    """What brings all splits' pixels to 0..1. None leaves that to their type: 255 for integers,
    and 1 for others."""
    if not splits:
        return None
    arrays = [split.images for split in splits]
    highs = [float(x.max()) for x in arrays]
    divisor = _divisor(min(float(x.min()) for x in arrays), max(highs), _is_integer(arrays[0]))
    divisors = [divisor or (255 if _is_integer(x) else 1) for x in arrays]
    scaled = np.divide(highs, divisors)
    for split, high, own in zip(splits, highs, scaled, strict=True):
        if 0 < own < scaled.max() / _MOST_CONTRAST:
            raise UsageError(
                f"{split.where}: Its {split.images.dtype} pixels go up to {high:.3g}, and another "
                f"split's {arrays[scaled.argmax()].dtype} ones to {highs[scaled.argmax()]:.3g}. "
                "Save all splits with one type and scale."
            )
    return divisor


def _divisor(low: float, high: float, is_integer: bool) -> int | None:
    if low < 0 or high >= 2**16:
        return None
    if high > (255 if is_integer else 256):
        return 2**16 - 1
    if is_integer:
        return 1 if high == 1 else None
    return 255 if high > 2 else None


def _is_integer(images: np.ndarray) -> bool:
    return images.dtype.kind in "iu"


def _idx_folder(found: list[File], split_by: SplitBy) -> dict[str, RawImages]:
    by_name = {files.unzipped_name(file).replace(".", "-"): file for file in found[::-1]}
    splits = {}
    for name, file in by_name.items():
        start, is_images, rest = name.partition("-images")
        if is_images:
            wanted = f"{start}-labels{rest.replace('idx3', 'idx1')}"
            if wanted not in by_name:
                raise UsageError(
                    f"{file} has no {wanted} beside it. Give --data a folder with both."
                )
            split = start if split_by == "content" else start.rpartition("-")[2]
            split = split.replace("t10k", "test")
            both = file, by_name[wanted]
            splits[split] = _checked(_idx(both[0]), _idx(both[1]), str(both[1]), both)
    return splits


def _idx(file: File) -> np.ndarray:
    content = compression.read_bytes(file)
    if content[:3] == b"\0\0\x08" and len(content) > 3 and len(content) >= 4 + 4 * content[3]:
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) == math.prod(shape):
            return values.reshape(shape)
    raise UsageError(f"{file} is truncated, or isn't an idx file of bytes. Fetch it again.")


def _archives(found: list[File], split_by: SplitBy) -> dict[str, RawImages]:
    """Arrays named x_SPLIT and y_SPLIT or SPLIT_images and SPLIT_labels; or a file a split."""
    splits, depth = dict[str, RawImages](), split_names.depth_of(found)
    groups = {"/".join(file.parts[depth:]).rpartition(".")[0]: [file] for file in found}
    groups = groups if split_by == "content" else by_position.by_split(found)
    for own, (file, *others) in groups.items():
        if others:
            raise UsageError(
                f"{file} and {others[0].name} are of one split. Join them, or name one."
            )
        arrays = _npz(file)
        for name in arrays:
            words = name.split("_")
            for x, y in [("x", "y"), ("images", "labels")]:
                partner = "_".join(y if word == x else word for word in words)
                if x in words and partner in arrays:
                    split = "_".join(word for word in words if word != x)
                    split = split or ("train" if len(found) == 1 else own)
                    split = f"{own}/{split}" if split in splits and split_by == "content" else split
                    where = f"{file} ({partner})"
                    splits[split] = _checked(arrays[name], arrays[partner], where, [file])
    return splits


def _npz(file: File) -> dict[str, np.ndarray]:
    try:
        archive = compression.opened_zip(file, compression.read_bytes(file))
        read = functools.partial(np.lib.format.read_array, allow_pickle=False)
        names = (name for name in archive.namelist() if name.endswith(".npy"))
        return {name.removesuffix(".npy").lower(): read(archive.open(name)) for name in names}
    except UsageError:
        raise
    except (ValueError, EOFError, MemoryError, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(
            f"Can't read {file}: {first_line(error)}. Save plain arrays with np.savez, since "
            "nothing is unpickled."
        ) from None


def _checked(
    images: np.ndarray, classes: np.ndarray, name: str, found: Sequence[File]
) -> RawImages:
    if images.ndim not in (3, 4) or not images.size or classes.size != len(images):
        raise UsageError(
            f"{name} has images {list(images.shape)} and labels {list(classes.shape)}. Give "
            "[count, height, width] or [count, height, width, channels], and one label for each."
        )
    if images.dtype.kind not in "biuf" or not np.isfinite(images).all():
        raise UsageError(f"{name}: Its images have values that aren't finite numbers. Repair them.")
    classes = classes.ravel() if classes.dtype.kind in "iu" else classes.ravel().astype(str)
    images = images[..., None] if images.ndim == 3 else images
    return RawImages(images, classes, name, found)
