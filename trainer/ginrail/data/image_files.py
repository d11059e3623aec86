"""Reading labelled images from idx files, npz files and a folder for each class."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from ginrail.data import cache, files, labels
from ginrail.data.indexed import fingerprint
from ginrail.data.tokenizers import Kept
from ginrail.errors import UsageError, first_line

_PICTURES = {"bmp", "gif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"}


class Labelled(NamedTuple):
    """uint8 or float [count, height, width, channels], and a class or a name for each."""

    images: np.ndarray
    labels: Any
    place_of: Callable[[int], str]
    digest: str


def read_splits(
    path: str, size: Sequence[int] | None, kept: Kept
) -> tuple[dict[str, Labelled], Kept]:
    """The splits by name, with their classes as int32; and the names of those, to keep."""
    found = files.files_at(path)
    if pictures := [file for file in found if files.ending(file) in _PICTURES]:
        splits = _folders(path, pictures, size)
    else:
        archives = [file for file in found if files.ending(file) == "npz"]
        splits = _archives(archives) if archives else _idx_folder(found)
        splits = {name: _resized(split, size) for name, split in splits.items()}
    if "train" not in splits:
        raise UsageError(
            f"{path} has no training images. Give a folder with a folder of pictures for each "
            "class, one with train-images-idx3-ubyte and its labels, an npz file with x_train and "
            "y_train, or tfds:NAME."
        )
    if all(np.asarray(split.labels).dtype.kind in "iu" for split in splits.values()):
        return {k: x._replace(labels=np.int32(x.labels)) for k, x in splits.items()}, {}
    _, names = labels.numbered(splits["train"].labels, splits["train"].place_of, kept)
    return {
        name: split._replace(labels=labels.numbered(split.labels, split.place_of, names)[0])
        for name, split in splits.items()
    }, names


def pixels_of(file: epath.Path, channels: int | None, size: Sequence[int] | None) -> np.ndarray:
    """uint8 [height, width, channels], turned upright. With no `channels`, 1 if it is grey."""
    from PIL import Image, ImageOps

    content = files.read_bytes(file)
    try:
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if picture.mode.startswith("I;16"):
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        is_grey = channels == 1 if channels else picture.mode in ("1", "L", "LA")
        pixels = np.asarray(picture.convert("L" if is_grey else "RGB"))
    except Exception as error:  # Pillow's decoders raise errors of many types.
        reason = "it is no picture" if "cannot identify" in str(error) else first_line(error)
        raise UsageError(f"Can't read the image {file}: {reason}. Replace or remove it.") from None
    return fitted(pixels.reshape(*pixels.shape[:2], -1), size)


def fitted(image: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Stretched to [height, width], if a size is given."""
    from PIL import Image

    if size is None or image.shape[:2] == tuple(size):
        return image
    planes = np.moveaxis(image, -1, 0).astype(np.float32)
    shape, method = (size[1], size[0]), Image.Resampling.BILINEAR
    resized = np.dstack([np.asarray(Image.fromarray(x).resize(shape, method)) for x in planes])
    return (resized if image.dtype.kind == "f" else resized.round()).astype(image.dtype)


def contact_sheet(images: np.ndarray) -> Any:
    """[count, height, width, channels] in 0..1 as one Pillow picture."""
    from PIL import Image

    columns = min(len(images), 2 * math.isqrt(len(images)))
    filled = np.pad(images, [(0, -len(images) % columns), (0, 0), (0, 0), (0, 0)])
    sheet = np.vstack([np.hstack(list(row)) for row in np.split(filled, len(filled) // columns)])
    pixels = (255 * sheet.clip(0, 1)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _resized(split: Labelled, size: Sequence[int] | None) -> Labelled:
    if size is None:
        return split
    return split._replace(images=np.stack([fitted(image, size) for image in split.images]))


def _folders(path: str, found: list[epath.Path], size: Sequence[int] | None) -> dict[str, Labelled]:
    if len({file.parent for file in found}) == 1:
        raise UsageError(f"{found[0].parent} is a single class. Put each class in its own folder.")
    splits = files.by_split(found)
    # One level down, 'train' is a class, as among vehicles.
    if "train" not in splits or len({file.parent.parent for file in found}) == 1:
        splits = {"train": found}

    def build(append: cache.Append) -> dict[str, Any]:
        with cache.progress("Reading the images", 2 * len(found), " files") as bar:
            shapes = {}
            for file in found:
                shapes[pixels_of(file, None, size).shape] = file
                bar.update()
                if len({shape[:2] for shape in shapes}) > 1:
                    (height, width, _), other = next(iter(shapes.items()))
                    raise UsageError(
                        f"{file} differs in size from {other.name}, which is {height} x {width}. "
                        f"To stretch them all, set Images.size = [{height}, {width}]."
                    )
            for name, members in splits.items():
                for file in members:
                    append(name, pixels_of(file, max(shapes)[2], size)[None])
                    bar.update()
        return {}

    entry = cache.cached(("images", path, size), list(cache.stamps(found)), build)

    def labelled(name: str, members: Sequence[epath.Path]) -> Labelled:
        classes = [file.parent.name for file in members]
        return Labelled(entry.arrays[name], classes, lambda i: str(members[i]), entry.digest)

    return {name: labelled(name, members) for name, members in splits.items()}


def _idx_folder(found: list[epath.Path]) -> dict[str, Labelled]:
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
            split = start.rpartition("-")[2].replace("t10k", "test")
            splits[split] = _checked(_idx(file), _idx(by_name[wanted]), str(by_name[wanted]))
    return splits


def _idx(file: epath.Path) -> np.ndarray:
    content = files.read_bytes(file)
    if content[:3] == b"\0\0\x08" and len(content) > 3 and len(content) >= 4 + 4 * content[3]:
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) == math.prod(shape):
            return values.reshape(shape)
    raise UsageError(f"{file} is cut short, or is no idx file of bytes. Fetch it again.")


def _archives(found: list[epath.Path]) -> dict[str, Labelled]:
    """Arrays named x_SPLIT and y_SPLIT or SPLIT_images and SPLIT_labels; or a file a split."""
    splits = {}
    for own, (file, *others) in files.by_split(found).items():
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
                    splits[split] = _checked(arrays[name], arrays[partner], f"{file} ({partner})")
    return splits


def _npz(file: epath.Path) -> dict[str, np.ndarray]:
    try:
        archive = np.load(io.BytesIO(files.read_bytes(file)), allow_pickle=False)
        return {name.lower(): archive[name] for name in archive.files}
    except (ValueError, EOFError, AttributeError, zlib.error, zipfile.BadZipFile) as error:
        reason = "it is pickled, or no npz file" if "pickle" in str(error) else first_line(error)
        raise UsageError(f"Can't read {file}: {reason}. Save plain arrays with np.savez.") from None


def _checked(images: np.ndarray, classes: np.ndarray, name: str) -> Labelled:
    if images.ndim not in (3, 4) or not images.size or classes.size != len(images):
        raise UsageError(
            f"{name} has images {list(images.shape)} and labels {list(classes.shape)}. Give "
            "[count, height, width] or [count, height, width, channels], and one label for each."
        )
    if images.dtype.kind not in "biuf" or not np.isfinite(images).all():
        raise UsageError(f"{name}: Its images have values that aren't finite numbers. Repair them.")
    classes = classes.ravel() if classes.dtype.kind in "iu" else classes.ravel().astype(str)
    images = images[..., None] if images.ndim == 3 else images
    return Labelled(
        images, classes, lambda index: f"{name}, example {index}", fingerprint([images])
    )
