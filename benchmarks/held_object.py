"""How often the finder picks the whole held object without asking: the tracked box on frame 0 against a labelled one.

python benchmarks/held_object.py TABLE    (columns id, video and box)
"""

import argparse
import time
from itertools import islice

import torch

from hoi_core.machine import best_device
from hoi_core.media.shots import find_cuts, shots_of
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import locate
from hoi_core.tables.sources import list_videos
from hoi_core.tracking.finder import Finder
from hoi_core.tracking.rects import box_iou
from hoi_core.tracking.sam import Rect, Sam, bounding_rect
from hoi_core.tracking.target import Candidate

RIGHT_IOU = 0.7


def box_on_first_frame(sam: Sam, video: Video, held: Candidate) -> Rect:
    frames = list(islice(video.frames(), held.frame + 1))[::-1]
    *_, mask = sam.follow(frames, sam.segment(frames[0], held.box))
    return bounding_rect(mask)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    rows, device = list_videos(locate(parser.parse_args().table)), torch.device(best_device())
    finder, right, wrong = Finder(Tracking(), Sam(Tracking(), device), device), 0, 0
    for row in rows:
        video = Video(locate(row.video), row.start, row.end)
        shots, began = shots_of(len(video), find_cuts(video))[:1], time.process_time()
        (finding,) = finder.search(video, shots, row.text)
        seconds = time.process_time() - began
        overlap = box_iou(box_on_first_frame(finder.sam, video, finding.held), row.box) if finding.held else 0
        is_sure = finding.held is not None and not finding.is_doubtful
        right += is_sure and overlap >= RIGHT_IOU
        wrong += is_sure and overlap < RIGHT_IOU
        ranked = ", ".join(f"{one.label} {one.score:.2f} (frame {one.frame})" for one in finding.candidates[:2])
        print(
            f"{row.id}: IoU {overlap:.2f}, {'sure' if is_sure else 'asks'}, {seconds:.0f} CPU s; {ranked}", flush=True
        )
    print(f"of {len(rows)}, {right} are sure with an IoU of at least {RIGHT_IOU}, and {wrong} are sure with less")
