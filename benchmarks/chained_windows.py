"""What ten chained windows do to a product: measured on studio scenes, which know where it truly is.

python benchmarks/chained_windows.py BUNDLE
"""

import argparse
from typing import NamedTuple

import numpy as np
from PIL import Image
from skimage.color import rgb2lab

from hoi_core.bundle import Bundle
from hoi_core.layout.product import Product
from hoi_core.machine import best_device
from hoi_core.media.morphology import dilate
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import windows_of
from hoi_core.render.worker import WindowWorker
from hoi_core.store import locate
from hoi_core.studio.swaps import StudioSwap, inputs_of, render_frames

SCENES, WINDOWS, MAGENTA, CYAN = 16, 10, (255, 0, 255), (0, 255, 255)


class Chain(NamedTuple):
    view_travel: float  # pixels
    drift: float  # the largest delta E between the product's mean colour in the first window and in a later one
    final_drift: float  # the same for the last window, in which whatever builds up is largest
    join_ratio: float  # the change across the joins, over that between the frames on either side of them
    magenta: int  # pixels, when the old object was magenta and the product is green


def leftover(worker: WindowWorker, swap: StudioSwap) -> int:
    """A pink wall can come out near magenta too, so only what a cyan object does not leave as well counts."""

    def without(colour):
        shots = list(swap.scene.film(Product(Image.new("RGBA", (90, 60), colour))))
        green = Product(Image.new("RGBA", (40, 90), (0, 200, 0)))
        return render_frames(worker, inputs_of(shots, green, worker.renderer.recipe)).astype(np.int16)

    result = without(MAGENTA)
    is_magenta = np.abs(result - np.int16(MAGENTA)).sum(axis=-1) < 150
    if not is_magenta.any():
        return 0
    return int((np.abs(result[is_magenta] - without(CYAN)[is_magenta]).sum(axis=-1) > 50).sum())


def measure_chain(worker: WindowWorker, number: int) -> Chain:
    recipe = worker.renderer.recipe
    stride = recipe.views.window - 1
    swap = StudioSwap(number, 1 + WINDOWS * stride, turn=0)  # a turn in depth changes the true video's colour too
    layout = (inputs := swap.inputs(recipe)).layout
    result, steps = render_frames(worker, inputs), windows_of(layout.appearances[0], layout.holes, recipe.views)[1:]
    assert len(steps) == WINDOWS
    travel = np.ptp([(step.view.x, step.view.y) for step in steps], axis=0).max()

    colours = np.array(
        [rgb2lab(f[dilate(shot.product, -2)]).mean(axis=0) for f, shot in zip(result, swap.truth, strict=True)]
    )
    by_window = colours[1:].reshape(WINDOWS, stride, 3).mean(axis=1)

    in_hole = swap.holes(layout) > 0.5
    changes = np.array(
        [np.abs(a.astype(int) - b)[where].mean() for a, b, where in zip(result[1:], result, in_hole, strict=False)]
    )
    joins = stride * np.arange(1, WINDOWS)
    ratio = changes[joins].mean() / np.mean([changes[joins - 1], changes[joins + 1]])

    drifts = np.linalg.norm(by_window - by_window[0], axis=1)
    return Chain(float(travel), float(drifts.max()), float(drifts[-1]), float(ratio), leftover(worker, swap))


def measure_chains(bundle: Bundle) -> list[Chain]:
    worker = WindowWorker(Renderer.of("bundle", bundle.recipe, bundle), best_device())
    return [measure_chain(worker, number) for number in range(SCENES)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    chains = np.array(measure_chains(Bundle.open(locate(parser.parse_args().bundle))))
    for name, values in zip(Chain._fields, chains.T, strict=True):
        print(f"{name}: mean {values.mean():.2f}, from {values.min():.2f} to {values.max():.2f}")
