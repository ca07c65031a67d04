"""How often the detector picks the held object: the tracked box on frame 0 against a labelled one.

python benchmarks/held_object.py TABLE    (columns id, video and box)
"""

import argparse
from itertools import islice

import numpy as np
import torch

from hoi_core.machine import best_device
from hoi_core.media.shots import find_cuts, shots_of
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import locate
from hoi_core.tables.sources import list_videos
from hoi_core.tracking.finder import Finder
from hoi_core.tracking.sam import Rect, Sam, bounding_rect
from hoi_core.tracking.target import Box, Candidate


def box_on_first_frame(sam: Sam, video: Video, held: Candidate) -> Rect:
    frames = list(islice(video.frames(), held.frame + 1))[::-1]
    *_, mask = sam.follow(frames, sam.segment(frames[0], held.box))
    return bounding_rect(mask)


def iou(one: Box, other: Box) -> float:
    shared = np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0).prod()
    return float(shared / (sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (one, other)) - shared))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    rows, device = (
        list_videos(locate(parser.parse_args().table)),
        torch.device(best_device()),
    )
    finder, right = Finder(Tracking(), Sam(Tracking(), device), device), 0
    for row in rows:
        video = Video(locate(row.video), row.start, row.end)
        (finding,) = finder.search(video, shots_of(len(video), find_cuts(video))[:1], row.text)
        overlap = iou(box_on_first_frame(finder.sam, video, finding.held), row.box) if finding.held else 0
        right += overlap >= 0.5
        ranked = ", ".join(f"{one.label} {one.score:.2f} (frame {one.frame})" for one in finding.candidates[:2])
        print(f"{row.id}: IoU {overlap:.2f}{', doubtful' * finding.is_doubtful}; {ranked}", flush=True)
    print(f"{right} of {len(rows)} have an IoU of at least 0.5")
