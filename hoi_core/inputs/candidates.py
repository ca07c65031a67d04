"""Announces the detector's choice of the held object. In doubt, it draws the candidates for the user to choose from."""

import logging
import math

from PIL import Image, ImageDraw, ImageFont
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.media.video import Video
from hoi_core.store import atomic_write
from hoi_core.tracking.target import Candidate, Finding

log = logging.getLogger(__name__)
SIDE, CAPTION_HEIGHT, COLUMNS = 640, 30, 3
LEAST_SHOWN = 0.15  # of the best score


def review(video: Video, text: str | None, picture: UPath, findings: list[Finding]) -> None:
    """Logs the detector's choices. It raises unless some shot has a held object and no shot is in doubt."""
    doubtful = [finding for finding in findings if finding.is_doubtful]
    if not doubtful and any(finding.held for finding in findings):
        for number, finding in enumerate(findings, 1):
            shot = f"shot {number} of {len(findings)}: " if len(findings) > 1 else ""
            if finding.held:
                log.info("%sfound the held object: %s", shot, _options(finding.held, video))
            else:
                log.warning("%s%s, so it is left as it is", shot, finding.why_none(text))
        return
    finding = (doubtful or findings)[0]
    cause = "it is not clear which object is held" if doubtful else finding.why_none(text)
    if not finding.candidates:
        raise InputError(f"in {video.path} {cause}: give --box or --point")
    raise InputError(f"in {video.path} {cause}. {offer(finding, video, picture)}")


def offer(finding: Finding, video: Video, picture: UPath, began: float = 0) -> str:
    """Draws the candidates, and says how to choose one. `video` may be a part of a recording, from `began` seconds."""
    shown = [one for one in finding.candidates if one.score >= LEAST_SHOWN * finding.candidates[0].score]
    choices = [_options(candidate, video, began) for candidate in shown]
    _draw(shown, choices, video, picture)
    return f"{picture} shows the candidates: give {' or '.join(choices)}"


def _options(candidate: Candidate, video: Video, began: float = 0) -> str:
    at = math.ceil(1000 * (began + video.time_of(candidate.frame))) / 1000  # rounded down, it would be the frame before
    return f"--box {','.join(f'{edge:g}' for edge in candidate.box)} --at {at:.10g}"


def _draw(candidates: list[Candidate], captions: list[str], video: Video, path: UPath) -> None:
    wanted = {candidate.frame for candidate in candidates}
    frames = {at: frame for at, frame in zip(range(max(wanted) + 1), video.frames(SIDE), strict=False) if at in wanted}
    scale = SIDE / max(video.width, video.height)
    size = (round(scale * video.width), round(scale * video.height))
    width, height = max(size[0], 400) + 4, size[1] + CAPTION_HEIGHT
    rows = math.ceil(len(candidates) / COLUMNS)
    sheet = Image.new("RGB", (width * min(len(candidates), COLUMNS), height * rows), "white")
    for position, candidate in enumerate(candidates):
        panel = Image.fromarray(frames[candidate.frame]).resize(size)
        ImageDraw.Draw(panel).rectangle([scale * edge for edge in candidate.box], outline="yellow", width=3)
        x, y = position % COLUMNS * width, position // COLUMNS * height
        sheet.paste(panel, (x, y + CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((x + 4, y + 5), captions[position], "black", ImageFont.load_default(18))
    with atomic_write(path) as partial:
        sheet.save(partial, "PNG")
