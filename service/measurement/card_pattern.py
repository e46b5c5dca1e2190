"""The printable scale card: a ChArUco pattern with a window, through which the pins are seen.

Both ends of the card lie on pins, so the row of pins is in the card's plane however the card rolls
about it. Every card is a part of one pattern, in which a marker's ID gives its position. The size
comes from the check length alone, so a card may be printed at any scale.

Positions are in squares from the center of the window, with x along the chain and y down the page.
"""

import io
import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from service.config.units import MM_PER_INCH

COLUMN_COUNT = 20
ROW_COUNT = 12
WINDOW_HALF_LENGTH_SQUARES = 8
CHECK_LENGTH_SQUARES = 12  # an even count, so that both edges run from black to white alike
BORDER_ROW_COUNT = 3  # on each side of the window
_MAX_WINDOW_HALF_ROWS = ROW_COUNT // 2 - BORDER_ROW_COUNT
_MIN_WINDOW_LENGTH_PITCHES = 5.2  # always shows four whole pins, as following the links needs
_MIN_WINDOW_HEIGHT_PITCHES = 1.15  # shows the plates
_MARKER_SQUARES = 2 / 3
_SQUARE_PX = 180
# The side of a square on each paper size, and the page in squares. A4's card also fits US Letter.
_SQUARE_MM_BY_PAPER = {"A4": 12.5, "A3": 17.5, "A2": 25.0, "A1": 35.0, "A0": 50.0}
_PAGE_SQUARES = 23.76, 16.8
_FONT_SQUARES = 0.25
_LINE_PX = 3

CardFormat = Literal["pdf", "png"]


@dataclass(frozen=True)
class CardLayout:
    paper: str
    square_mm: float
    window_half_rows: int

    @classmethod
    def from_pitch(cls, pitch_mm: float) -> "CardLayout":
        """Returns the smallest card whose window shows enough of a chain, or else the largest."""
        min_square_mm = _MIN_WINDOW_LENGTH_PITCHES * pitch_mm / (2 * WINDOW_HALF_LENGTH_SQUARES)
        papers = (name for name, mm in _SQUARE_MM_BY_PAPER.items() if mm >= min_square_mm)
        square_mm = _SQUARE_MM_BY_PAPER[paper := next(papers, "A0")]
        half_rows = math.ceil(_MIN_WINDOW_HEIGHT_PITCHES * pitch_mm / square_mm / 2)
        return cls(paper, square_mm, min(half_rows, _MAX_WINDOW_HALF_ROWS))

    @property
    def check_length_mm(self) -> float:
        return CHECK_LENGTH_SQUARES * self.square_mm

    @property
    def px_per_mm(self) -> float:
        return _SQUARE_PX / self.square_mm


def create_board() -> cv2.aruco.CharucoBoard:
    """Returns the whole pattern, with lengths in squares from its top left corner."""
    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_250)
    return cv2.aruco.CharucoBoard((COLUMN_COUNT, ROW_COUNT), 1.0, _MARKER_SQUARES, dictionary)


def draw_card(layout: CardLayout) -> Image.Image:
    """Returns the grayscale page, with the center of the window at its center."""
    size = [2 * round(squares * _SQUARE_PX / 2) for squares in _PAGE_SQUARES]
    page = Image.new("L", (size[0], size[1]), 255)

    def to_px(x: float, y: float) -> tuple[int, int]:
        return round(size[0] / 2 + x * _SQUARE_PX), round(size[1] / 2 + y * _SQUARE_PX)

    pattern = np.array(
        create_board().generateImage((COLUMN_COUNT * _SQUARE_PX, ROW_COUNT * _SQUARE_PX))
    )
    inner = layout.window_half_rows
    outer = inner + BORDER_ROW_COUNT
    for top in -outer, inner:
        first_px = (ROW_COUNT // 2 + top) * _SQUARE_PX
        border = pattern[first_px : first_px + BORDER_ROW_COUNT * _SQUARE_PX]
        page.paste(Image.fromarray(border), to_px(-COLUMN_COUNT / 2, top))

    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(_FONT_SQUARES * _SQUARE_PX)
    half_length = WINDOW_HALF_LENGTH_SQUARES
    window = to_px(-half_length, -inner), to_px(half_length, inner)
    draw.rectangle(window, outline=0, width=_LINE_PX)
    instructions = (
        "pinpitch scale card. Glue it to a flat, stiff board, and cut out this window.\n"
        "Stop the chain and lock it out. Lay both ends of the card on pins.\n"
        "Give the check length, and the thickness of card and board."
    )
    draw.multiline_text(to_px(0, 0), instructions, 0, font, "mm", align="center")
    half_check = CHECK_LENGTH_SQUARES / 2
    for x in -half_check, half_check:
        tip_y = -outer - 0.1
        draw.polygon(
            [to_px(x, tip_y), to_px(x - 0.15, tip_y - 0.4), to_px(x + 0.15, tip_y - 0.4)], 0
        )
    check_text = (
        f"Check length, about {layout.check_length_mm:g} mm. "
        "Measure it between the squares' edges at the arrows: ____________ mm"
    )
    draw.text(to_px(0, -outer - 0.35), check_text, 0, font, "mm")
    return page


@cache  # there are 15 layouts, of some 20 kB each
def encode_card(layout: CardLayout, file_format: CardFormat) -> bytes:
    """Returns the page as a file that prints at its nominal size."""
    dpi = layout.px_per_mm * MM_PER_INCH
    page = draw_card(layout).convert("1", dither=Image.Dither.NONE)
    page.save(buffer := io.BytesIO(), file_format, dpi=(dpi, dpi), title="pinpitch scale card")
    return buffer.getvalue()
