"""The second stage: find the held object and follow it."""

from functools import cached_property

import torch

from hoi_core.errors import reading_input
from hoi_core.media.video import Video
from hoi_core.preparation.items import Item, Unusable
from hoi_core.preparation.stage import ClipStage
from hoi_core.store import locate
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Track, track_path
from hoi_core.tracking.tracker import Tracker


class TrackStage(ClipStage):
    def work(self, item: Item) -> None:
        """A prompt is followed on the source, so that `reenact` shares the track.

        Without one each part is searched by itself, since a presenter takes up one product after another.
        """
        assert item.scan
        row, target, cache = item.row, Target.of(item.row), self.workspace.cache
        if item.is_prompted:
            content, span, cuts = item.source, (row.start, row.end), item.scan.cuts
        else:
            content, span, cuts = item.parts[0].clean, (0, None), ()
        with reading_input():
            key = self._tracker.key(content, *span, target)
        if not track_path(cache, key).exists():
            path = locate(row.video) if item.is_prompted else self.workspace.stored_clean(content)
            self._tracker.follow(Video(path, *span), target, key, cuts)
            item.was_tracked = True
        findings = Track.load(cache, key, range(1)).notes.findings if target.needs_detector else []
        if findings and not findings[0].held:
            raise Unusable("no held object", findings[0].why_none(row.text))
        for part in item.open_parts:
            part.track, part.doubtful = key, any(finding.is_doubtful for finding in findings)

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.recipe.tracking, self.workspace.cache, torch.device(self.device))
