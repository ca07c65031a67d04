"""Turns decoded frames into what a player shows: upright, with square pixels, in 8-bit SDR RGB."""

import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from hoi_core.arrays import Array, Frame
from hoi_core.errors import InputError
from hoi_core.media.colour import (
    BT601,
    BT709,
    BT2020,
    DISPLAY_P3,
    HDR_NAMES,
    PRIMARIES,
    UNSPECIFIED,
    ColourTags,
    colour_grid,
    hdr_to_sdr,
    wide_gamut_to_srgb,
)

log = logging.getLogger(__name__)

# Well above real videos (8K has 35 million pixels), and low enough that a bad file cannot exhaust a machine.
MAX_FRAME_SIDE, MAX_FRAME_PIXELS = 16_384, 80_000_000
# swscale's fast default darkens every round trip through RGB by a level or two.
EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
DOWNSCALE = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
UNCONVERTIBLE_MATRICES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "IPT-C2"}
UNTAGGED_MATRICES = (0, UNSPECIFIED, 3)  # 0 is RGB, which YUV frames get from careless encoders, and 3 is reserved
ASSUMED_MATRICES = {BT601: Colorspace.ITU601, BT709: Colorspace.ITU709, BT2020: Colorspace.BT2020}
HALD_LEVEL = 8  # a look-up table with 8 ** 2 steps a channel, as an image 8 ** 3 pixels wide and high


def check_frame_size(width: int, height: int, name: str) -> None:
    if max(width, height) > MAX_FRAME_SIDE or width * height > MAX_FRAME_PIXELS:
        limit = f"{MAX_FRAME_SIDE} pixels a side and {MAX_FRAME_PIXELS // 10**6} megapixels"
        raise InputError(f"{name} is {width}x{height}, and the limit is {limit}")


class FrameConverter:
    """Converts a video's decoded frames to RGB, at the size and orientation of its first frame."""

    def __init__(self, first: av.VideoFrame, stream: Any, name: str) -> None:
        self._name, self.is_interlaced = name, first.interlaced_frame
        self._stored_size = (first.width, first.height)
        self._square_size = (max(round(first.width * (stream.sample_aspect_ratio or 1)), 1), first.height)
        check_frame_size(*self._square_size, name)
        side_data = {kind.name: entry for kind, entry in first.side_data.items()}
        self._transposed, self._row_step, self._column_step = _orientation(side_data.get("DISPLAYMATRIX"))
        self.width, self.height = self._square_size[::-1] if self._transposed else self._square_size

        dolby = "DOVI_RPU_BUFFER" in side_data or stream.codec_context.codec_tag in ("dvh1", "dvhe", "dav1")
        if dolby and UNSPECIFIED in (first.color_trc, first.colorspace):  # other profiles tag their base layer
            raise InputError(f"{name} is Dolby Vision profile 5, whose colours need Dolby's decoder: export it as SDR")
        if matrix := UNCONVERTIBLE_MATRICES.get(first.colorspace):
            raise InputError(f"{name} stores its colours as {matrix}, which cannot be converted: export it as BT.709")
        # Players guess an untagged video's matrix from its size; this is mpv's rule. The result states it.
        self._assumed_matrix = BT709 if first.width >= 1280 or first.height > 576 else BT601
        matrix_code = self._assumed_matrix if first.colorspace in UNTAGGED_MATRICES else first.colorspace
        self.colour = ColourTags(matrix_code, first.color_range or 1, first.color_primaries, first.color_trc)
        if kind := self._mapped_kind(first):
            _log_conversion(name, kind[0])
        if kind or first.format.is_rgb or first.format.has_palette:
            self.colour = ColourTags()

    def convert(
        self, frames: Iterable[av.VideoFrame], stream: Any, longest_side: int | None, as_mask: bool = False
    ) -> Iterator[Frame]:
        """Yields (H, W, 3) uint8 for each frame, letterboxed if its size differs from the first's.

        A mask's levels are not tone-mapped, and it has a fourth channel if its frames have alpha.
        """
        scale = min(longest_side / max(self._square_size), 1) if longest_side else 1
        width, height = (max(round(side * scale), 1) for side in self._square_size)
        scaler, mapper = VideoReformatter(), None
        for frame in frames:
            size = (width, height)
            if (frame.width, frame.height) != self._stored_size:
                size = _fit_inside(frame.width * (stream.codec_context.sample_aspect_ratio or 1) / frame.height, *size)
            if as_mask and frame.format.name.startswith("gray16") and (labels := frame.to_ndarray()).max() < 256:
                frame = av.VideoFrame.from_ndarray(labels.astype(np.uint8), format="gray")  # scaled, they would be 0
            kind = None if as_mask else self._mapped_kind(frame)
            has_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
            try:
                converted = scaler.reformat(
                    frame,
                    *size,
                    format="rgb48le" if kind else "rgba" if as_mask and has_alpha else "rgb24",
                    src_colorspace=self._matrix_if_untagged(frame),
                    interpolation=EXACT if scale == 1 else DOWNSCALE,
                    threads=1,
                )
            except av.FFmpegError as error:
                raise InputError(f"{self._name} has pixels that cannot be converted to RGB") from error
            if kind:
                if mapper is None or mapper.made_for != (size, kind):
                    _log_conversion(self._name, kind[0])
                    mapper = _ToneMapper(size, kind)
                rgb = mapper.to_sdr(converted)
            else:
                rgb = converted.to_ndarray()
            rgb = _letterbox(rgb, width, height)
            rgb = rgb.swapaxes(0, 1) if self._transposed else rgb
            yield np.ascontiguousarray(rgb[:: self._row_step, :: self._column_step])

    def _matrix_if_untagged(self, frame: av.VideoFrame) -> Colorspace | None:
        if frame.colorspace not in UNTAGGED_MATRICES or frame.format.is_rgb or frame.format.has_palette:
            return None
        is_bt2020 = frame.color_trc in HDR_NAMES or frame.color_primaries == BT2020
        return ASSUMED_MATRICES[BT2020 if is_bt2020 else self._assumed_matrix]

    def _mapped_kind(self, frame: av.VideoFrame) -> tuple[int, int] | None:
        """The transfer function and primaries of a frame in HDR or a wide gamut; None if it needs no mapping."""
        if frame.color_trc not in HDR_NAMES:
            return (BT709, frame.color_primaries) if frame.color_primaries in (BT2020, DISPLAY_P3) else None
        primaries = BT2020 if frame.color_primaries == UNSPECIFIED else frame.color_primaries
        if primaries not in PRIMARIES:
            raise InputError(f"{self._name} is HDR in a gamut other than BT.2020, P3 or BT.709: export it as SDR")
        return frame.color_trc, primaries


def _orientation(display_matrix: Any) -> tuple[bool, int, int]:
    """Whether to swap the axes, and then the steps through rows and columns: any quarter turn or mirroring."""
    if display_matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()  # x, y -> ax + cy, bx + dy
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1


def _fit_inside(aspect: float, width: int, height: int) -> tuple[int, int]:
    if abs(aspect * height / width - 1) < 0.01:  # 854x480 is meant as 16:9
        return width, height
    return max(min(round(height * aspect), width), 1), max(min(round(width / aspect), height), 1)


def _letterbox(rgb: Frame, width: int, height: int) -> Frame:
    rows, columns = height - rgb.shape[0], width - rgb.shape[1]
    if not rows and not columns:
        return rgb
    return np.pad(rgb, ((rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)))


@lru_cache(maxsize=256)  # one line a file, though a job opens it several times
def _log_conversion(name: str, transfer: int) -> None:
    kind = f"HDR ({HDR_NAMES[transfer]})" if transfer in HDR_NAMES else "in a wide gamut"
    log.info("%s is %s: converting it to SDR BT.709", name, kind)


@cache
def _hald_table(transfer: int, primaries: int) -> Array:
    """The tone map as a (512, 512, 3) uint16 Hald CLUT, packed, since haldclut misreads planar ones."""
    grid = colour_grid(HALD_LEVEL**2)
    sdr = hdr_to_sdr(grid, transfer, primaries) if transfer in HDR_NAMES else wide_gamut_to_srgb(grid, primaries)
    levels = np.round(sdr * 255 * 256 + 128)  # raised so that dropping the low byte rounds
    return levels.astype(np.uint16).reshape(HALD_LEVEL**3, HALD_LEVEL**3, 3)


class _ToneMapper:
    """Applies the tone or gamut map as a look-up table in FFmpeg, many times faster than NumPy could."""

    def __init__(self, size: tuple[int, int], kind: tuple[int, int]) -> None:
        self.made_for, self._count = (size, kind), 0
        table = av.VideoFrame.from_ndarray(_hald_table(*kind), format="rgb48le")
        table.pts = 0
        self._graph: Any = av.filter.Graph()
        self._graph.threads = 1
        self._source, table_source = (
            self._graph.add_buffer(width=width, height=height, format="rgb48le", time_base=Fraction(1))
            for width, height in (size, (table.width, table.height))
        )
        lut = self._graph.add("haldclut", "clut=first")
        self._sink: Any = self._graph.add("buffersink")
        self._source.link_to(lut, 0, 0)
        table_source.link_to(lut, 0, 1)
        lut.link_to(self._sink)
        self._graph.configure()
        table_source.push(table)
        table_source.push(None)

    def to_sdr(self, frame: av.VideoFrame) -> Frame:
        frame.pts, self._count = self._count, self._count + 1
        self._source.push(frame)
        return (self._sink.pull().to_ndarray() >> 8).astype(np.uint8)
