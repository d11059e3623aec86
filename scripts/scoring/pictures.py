"""The pictures of docs/results.md."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from drills.processes import losses
from ginrail.core import transform
from scoring.figures import opened


def learning_curves(configs: Mapping[str, Mapping[str, Path]], file: Path) -> None:
    lines = -(-len(configs) // 3)
    figure = Figure((12, 2.8 * lines), layout="constrained")
    for index, (config, runs) in enumerate(configs.items(), 1):
        axes = figure.add_subplot(lines, 3, index, title=config, xlabel="step", ylabel="loss")
        for number, (run, folder) in enumerate(runs.items()):
            axes.plot(*zip(*losses(folder), strict=True), f"C{number}", alpha=0.4, linewidth=1)
            axes.plot(*zip(*losses(folder, "eval"), strict=True), f"C{number}o-", label=run)
        axes.legend()
    figure.suptitle("Thin lines: training batches. Dots: held-out data.")
    figure.savefig(file, dpi=80)


def flow_samples(folder: Path, file: Path, lines: int = 4, columns: int = 16) -> None:
    trainer = opened(folder)
    model = transform(lambda: trainer.model.sample(lines * columns))
    images = np.asarray(jax.jit(model.apply)(trainer.variables, jax.random.key(0))[0])
    sheet = np.vstack([np.hstack(line) for line in np.split(images, lines)]).squeeze()
    Image.fromarray(np.uint8(255 * sheet.repeat(2, 0).repeat(2, 1))).save(file)
