"""The stage of `hoi prepare` that tracks the held object and the hands on it."""

from collections.abc import Callable
from functools import cache, cached_property

import torch

from hoi_core.errors import TaskError, UnreadableFile, reading_input
from hoi_core.input_warnings import recording_warnings, stored_warnings
from hoi_core.inputs.candidates import offer
from hoi_core.media.masks import masks_digest, read_masks
from hoi_core.media.video import Video
from hoi_core.preparation.items import Item
from hoi_core.preparation.stages import ClipStage
from hoi_core.store import exists, fingerprint, locate, remove_file
from hoi_core.tracking.target import Finding, Target
from hoi_core.tracking.track import Track, TrackMeta, track_path
from hoi_core.tracking.tracker import Tracker


class TrackStage(ClipStage):
    def work(self, item: Item) -> None:
        """Tracks a prompted row on its source, so that `reenact` shares the track.

        Without one each part is searched by itself, since a presenter takes up one product after another.
        """
        assert item.scan
        row, target, cuts = item.row, Target.of(item.row), item.scan.cuts if item.is_prompted else ()
        content, span = (item.source, (row.start, row.end)) if item.is_prompted else (item.parts[0].clean, (0, None))

        @cache
        def video() -> Video:
            return Video(locate(row.video) if item.is_prompted else self.workspace.stored_clean(content), *span)

        def review(findings: list[Finding]) -> None:
            self._refuse_doubt(item, video, findings)

        key = self._stored(
            item,
            lambda: self._tracker.key(content, span[0], span[1], Target.of(row)),
            lambda key: self._tracker.follow(video(), target, key, cuts, review),
            row.mask,
        )
        findings = Track.load(self.workspace.cache, key, range(1)).notes.findings if target.needs_detector else []
        if findings and not findings[0].held:
            raise TaskError("no held object", findings[0].why_none(row.text))
        review(findings)
        hands = self._hands(item, video, key) if self.recipe.uses_hands else ""
        for part in item.open_parts:
            part.track, part.hands, part.doubtful = key, hands, any(finding.is_doubtful for finding in findings)

    def _hands(self, item: Item, video: Callable[[], Video], track: str) -> str:
        """The key of the hands' track. Given masks cover the whole row, even where its parts are tracked apart."""
        row, root = item.row, self.workspace.cache
        if not (url := row.fingers):
            key = self._tracker.hands_key(track)
            return self._stored(
                item, lambda: key, lambda _: self._tracker.follow_hands(video(), Track.load(root, track))
            )

        def store(key: str) -> None:
            whole = video() if item.is_prompted else Video(locate(row.video), row.start, row.end)
            Track(key, read_masks(locate(url), whole, "hands"), TrackMeta(fps=whole.timeline.fps)).save(root)

        index = fingerprint(item.source, row.start, row.end)
        return self._stored(item, lambda: fingerprint(index, masks_digest(locate(url))), store, url)

    def _stored(
        self, item: Item, key_of: Callable[[], str], store: Callable[[str], object], masks: str | None = None
    ) -> str:
        """Stores a track unless the cache has it, and returns its key. `masks` is the user's file, if it has one."""
        root = self.workspace.cache
        with reading_input():
            key = key_of()
        if not exists(track_path(root, key)):
            with recording_warnings(root, key):
                store(key)
            if masks and key_of() != key:
                remove_file(track_path(root, key))  # under that key it would be wrong for ever
                raise UnreadableFile(f"{masks} changed while it was read")
            item.was_tracked = True
        item.warnings = [*item.warnings, *stored_warnings(root, key)]
        return key

    def _refuse_doubt(self, item: Item, video: Callable[[], Video], findings: list[Finding]) -> None:
        """Leaves a doubtful pick out, before it is tracked, with the cells that would confirm it."""
        if self.recipe.clips.keep_doubtful or not findings or not findings[0].is_doubtful:
            return
        assert item.scan
        part = item.open_parts[0]
        began = 0 if item.is_prompted else item.row.start + part.first / item.scan.fps
        choice = offer(findings[0], video(), self.workspace.root / "candidates" / f"{part.clean}.png", began)
        raise TaskError("doubtful pick", f"it is not clear which object is held. {choice}, in the columns box and at")

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.recipe.tracking, self.workspace.cache, torch.device(self.device))
