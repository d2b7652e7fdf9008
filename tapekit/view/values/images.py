"""Draws an array as a PNG, with the range of its colours or its axis written underneath."""

from __future__ import annotations

from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIDE, _CAPTION = 256, 14
_SHADES = 127
_FLAW, _INK, _PAPER = range(_SHADES, _SHADES + 3)
"""Their places in the palette, after the colour map."""


class Png(NamedTuple):
    data: bytes
    width: int
    height: int


def most_bytes(shape: tuple[int, ...]) -> int:
    """About the largest PNG of a field with that shape."""
    rows, columns = (min(length, _SIDE) for length in _plane(np.broadcast_to(0, shape)).shape)
    return min(3 * rows * columns, _SIDE**2) + 3000


def is_field(shape: tuple[int, ...]) -> bool:
    return sum(length > 1 for length in shape) >= 2


def drawn(entries: Any) -> Png:
    entries = np.asarray(entries)
    with np.errstate(all="ignore"):
        return _heat_map(_plane(entries)) if is_field(entries.shape) else _curve(entries.ravel())


def _plane(field: Any) -> Any:
    """The middle slice across the shortest axes, thinned to at most `_SIDE` entries each way."""
    field = np.squeeze(field)
    while field.ndim > 2:
        field = np.moveaxis(field, np.argmin(field.shape), 0)
        field = field[len(field) // 2]
    return field[tuple(slice(None, None, -(-length // _SIDE)) for length in field.shape)]


def _heat_map(field: Any) -> Png:
    """White is zero, unless all is far from zero. What is not finite is green."""
    finite, (low, high) = _finite_range(field)
    is_signed = not (0 < high / 2 < low or high < low / 2 < 0) or low == high
    size = max(-low, high)
    start, stop = (-size, size) if is_signed else (low, high)
    if stop > start:
        shades = (field / size - start / size) * (
            (_SHADES - 1) / (stop / size - start / size)
        ) + 0.5
    else:
        shades = np.full(field.shape, _SHADES // 2)
    image = Image.fromarray(np.where(finite, shades, _FLAW).astype(np.uint8))
    width, height = (max(_SIDE // 4, _SIDE * n // max(field.shape)) for n in field.shape[::-1])
    image = image.resize((width, height), Image.Resampling.NEAREST)
    return _captioned(image, low, high, finite, "RdBu_r" if is_signed else "viridis")


def _curve(values: Any) -> Png:
    finite, (low, high) = _finite_range(values := values.astype(float))
    image = Image.new("L", (_SIDE, _SIDE // 2), _PAPER)
    values, finite = (np.repeat(each, 2) if len(each) == 1 else each for each in (values, finite))
    share = (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else 0 * values + 0.5
    xs, ys = np.linspace(4, _SIDE - 5, len(values)), 4 + (1 - share) * (image.height - 9)
    pen = ImageDraw.Draw(image)
    for x in np.unique(xs[~finite].round()):
        pen.line([(x, 0), (x, image.height)], _FLAW)
    pen.line(np.column_stack([xs, ys])[finite].ravel().tolist(), 8, width=2)
    return _captioned(image, low, high, finite, "RdBu_r")


def _finite_range(entries: Any) -> tuple[Any, tuple[float, float]]:
    finite = np.isfinite(entries)
    known = entries if finite.all() else entries[finite]
    return finite, (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)


def _captioned(image: Image.Image, low: float, high: float, finite: Any, colours: str) -> Png:
    sheet = Image.new("L", (_SIDE, image.height + _CAPTION), _PAPER)
    sheet.paste(image)
    text = f"{low + 0.0:.3g} to {high + 0.0:.3g}" + ("" if finite.all() else ", green: not finite")
    ImageDraw.Draw(sheet).text((2, image.height + 2), text, _INK, _font())
    sheet.putpalette(_palette(colours))
    sheet.save(file := BytesIO(), "PNG", compress_level=1)
    return Png(file.getvalue(), *sheet.size)


@cache
def _font() -> Any:
    """A bitmap: the grey edges of other fonts would pick colours from the palette."""
    return ImageFont.load_default_imagefont()


@cache
def _palette(name: str) -> bytes:
    from matplotlib import colormaps

    shades = colormaps[name](np.linspace(0, 1, _SHADES), bytes=True)[:, :3]
    return bytes(np.ravel(shades)) + bytes([0, 200, 0, 0, 0, 0, 255, 255, 255])
