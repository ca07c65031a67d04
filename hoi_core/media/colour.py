"""Colour tags, and the conversion of HDR and wide-gamut colours to SDR BT.709."""

from dataclasses import dataclass

import numpy as np

from hoi_core.arrays import Array

PQ, HLG = 16, 18
HDR_NAMES = {PQ: "PQ", HLG: "HLG"}
BT709, UNSPECIFIED, BT601, BT2020, DISPLAY_P3 = 1, 2, 6, 9, 12
# The CIE x and y of red, green and blue. All three have D65 for white.
PRIMARIES = {
    BT709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
D65 = (0.3127, 0.3290)
PEAK_NITS, WHITE_NITS = 1000, 203  # BT.2408's reference display, and a white object on it
M1, M2, C1, C2, C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128  # BT.2100's PQ
A, B, C = 0.17883277, 0.28466892, 0.55991073  # BT.2100's HLG


@dataclass(frozen=True)
class ColourTags:
    """FFmpeg's numbers (ITU-T H.273); the defaults are BT.709 in limited range."""

    matrix: int = 1
    range: int = 1
    primaries: int = 1
    transfer: int = 1


def colour_grid(steps: int) -> Array:
    """(steps ** 3, 3) in 0..1, red changing fastest: the inputs of a 3D look-up table."""
    return np.indices((steps,) * 3).reshape(3, -1)[::-1].T / (steps - 1)


def hdr_to_sdr(signal: Array, transfer: int, primaries: int) -> Array:
    """Tone-maps (N, 3) HDR colours in 0..1 to SDR BT.709, by way of display light as in ITU-R BT.2408."""
    nits = _pq_to_nits(signal) if transfer == PQ else _hlg_to_nits(signal, primaries)
    nits = _to_bt709(nits, primaries)
    brightest = np.maximum(nits.max(axis=1, keepdims=True), 1e-6)  # one gain for all three keeps the hue
    light = nits * _roll_off(brightest) / brightest / WHITE_NITS
    return np.clip(light, 0, 1) ** (1 / 2.4)  # BT.1886


def wide_gamut_to_srgb(signal: Array, primaries: int) -> Array:
    """Gamut-maps (N, 3) colours in 0..1 to sRGB. Input and output both have sRGB's transfer curve."""
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = np.clip(_to_bt709(light, primaries), 0, 1)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _pq_to_nits(signal: Array) -> Array:
    power = signal ** (1 / M2)
    return 10_000 * (np.maximum(power - C1, 0) / (C2 - C3 * power)) ** (1 / M1)


def _nits_to_pq(nits: Array | float) -> Array:
    power = (np.asarray(nits) / 10_000) ** M1
    return ((C1 + C2 * power) / (1 + C3 * power)) ** M2


def _hlg_to_nits(signal: Array, primaries: int) -> Array:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - C) / A) + B) / 12)
    return PEAK_NITS * scene * (scene @ _to_xyz(primaries)[1])[:, None] ** 0.2


def _roll_off(nits: Array) -> Array:
    """BT.2408's EETF (annex 5): shadows and mid-tones stay, and all up to the peak is eased in below SDR's white."""
    peak = _nits_to_pq(PEAK_NITS)
    level, top = np.minimum(_nits_to_pq(nits) / peak, 1), _nits_to_pq(WHITE_NITS) / peak
    knee = 1.5 * top - 0.5
    t = (level - knee) / (1 - knee)
    spline = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * top
    return _pq_to_nits(peak * np.where(level < knee, level, spline))


def _to_bt709(light: Array, primaries: int) -> Array:
    """Converts linear RGB to BT.709, desaturating an out-of-gamut colour at constant luminance until it fits."""
    xyz = light @ _to_xyz(primaries).T
    rgb, grey = xyz @ np.linalg.inv(_to_xyz(BT709)).T, xyz[:, 1:2]
    below_zero = np.maximum(-rgb.min(axis=1, keepdims=True), 0)
    return grey + (rgb - grey) * grey / np.maximum(grey + below_zero, 1e-12)


def _to_xyz(primaries: int) -> Array:
    """The (3, 3) matrix from linear RGB to CIE XYZ."""
    *corners, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*PRIMARIES[primaries], D65))
    columns = np.column_stack(corners)
    return columns * np.linalg.solve(columns, white)
