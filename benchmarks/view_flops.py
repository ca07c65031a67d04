"""How many times fewer FLOPs Wan-14B spends on the view than on the whole frame, both at 480p's pixel density.

python benchmarks/view_flops.py VIDEOS PRODUCTS CACHE [--set A.B=C]

It takes the first window of each video, with the margin and buckets of `wan14b`.
"""

import argparse
from functools import cache, partial

from hoi_core.inputs.preparer import InputPreparer
from hoi_core.layout.hole import Keep
from hoi_core.layout.placement import plan_swap
from hoi_core.models.families import family_of
from hoi_core.models.flops import count_flops
from hoi_core.render.tasks import windows_of
from hoi_core.store import locate
from hoi_core.tables.sources import list_products, list_videos
from hoi_jobs.resolve import open_recipe


def whole_frame(shape):
    """At 480p, in whole tokens, and within Wan's 832."""
    return tuple(min(16 * round(side * 480 / min(shape[:2]) / 16), 832) for side in shape[1::-1])


def ratios(videos, products, folder, settings):
    recipe = open_recipe("wan14b", ["views.short_side=480", *settings])
    family = family_of(recipe, "video")
    flops = cache(partial(count_flops, family, family.config()))
    inputs = InputPreparer(recipe.tracking, folder)
    for row in products:
        inputs.prepare_product(row, inputs.keys_of_product(row))
    for video in videos:
        inputs.prepare_video(video, keys := inputs.keys_of_video(video, recipe.uses_hands), folder / "candidates.png")
        summary, cells = inputs.cache.summary(keys), []
        for row in products:
            product = inputs.cache.product(inputs.keys_of_product(row))
            layout = plan_swap(
                summary.boxes(recipe.placement), product, summary.shape, recipe, keep=Keep(summary.faces)
            )
            view = windows_of(layout.appearances[0][: recipe.views.window], layout.holes, recipe.views)[-1].view
            density = min(summary.shape[:2]) / view.pixel[0]
            cell = f"{flops(whole_frame(summary.shape)) / flops(view.size):.1f} ({view.size[0]}x{view.size[1]}"
            cells.append(cell + (f", at {density:.0f}p)" if density < 475 else ")"))
        yield [video.id, *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("videos", "products", "cache"):
        parser.add_argument(name, type=locate)
    parser.add_argument("--set", action="append", default=[], metavar="A.B=C")
    given = parser.parse_args()
    products = list_products(given.products)
    print("|", " | ".join(["Clip", *(row.id for row in products)]), "|\n" + "|---" * (1 + len(products)) + "|")
    for cells in ratios(list_videos(given.videos), products, given.cache, given.set):
        print("|", " | ".join(cells), "|")
