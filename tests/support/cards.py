"""Renders hand-held views of a chain under a printed scale card."""

import io
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from service.measurement import card_pattern
from service.measurement.card_pattern import CardLayout, encode_card

_SUPERSAMPLING = 2
_TEXTURE_REDUCTION = 3


@dataclass(frozen=True)
class PrintedCard:
    """The product's file as a printer scales it, with the window cut out."""

    layout: CardLayout
    height_mm: float = 0.2  # of its face above the pins' ends
    scale: tuple[float, float] = 1.0, 1.0  # along and across the chain
    roll: float = 0.0  # about the row of pins, in radians
    bow_mm: float = 0.0  # by which its middle is nearer the camera than its ends

    @property
    def check_length_mm(self):
        return self.layout.check_length_mm * self.scale[0]


def create_card_overlay(card, camera):
    """Returns a function that draws `card` over an image of `camera`, with blur and noise."""
    page = Image.open(io.BytesIO(encode_card(card.layout, "png"))).convert("L")
    texture = np.float32(page)[:, : page.width // _TEXTURE_REDUCTION * _TEXTURE_REDUCTION]
    texture = cv2.resize(
        texture,
        None,
        fx=1 / _TEXTURE_REDUCTION,
        fy=1 / _TEXTURE_REDUCTION,
        interpolation=cv2.INTER_AREA,
    )
    width, height = camera.image_size
    # Each ray meets the card at a height that depends on where it meets it.
    step = 8
    rows, columns = np.mgrid[-1 : height // step + 2, -1 : width // step + 2]
    on_pins = camera.to_plane((np.dstack([columns, rows]) + 0.5) * step - 0.5)
    points = on_pins
    support_mm = 9 * card.layout.square_mm  # the middle of either end
    for _ in range(6):
        bow_mm = card.bow_mm * (1 - (points[..., :1] / support_mm).clip(-1.2, 1.2) ** 2)
        lift_mm = card.height_mm + bow_mm + np.tan(card.roll) * points[..., 1:]
        points = on_pins + (camera.camera_mm[:2] - on_pins) * lift_mm / -camera.camera_mm[2]
    points = np.float32(points / [card.scale[0], card.scale[1] * np.cos(card.roll)])
    fine_step = step * _SUPERSAMPLING
    points = cv2.resize(points, None, fx=fine_step, fy=fine_step)[fine_step:, fine_step:]
    points = points[: height * _SUPERSAMPLING, : width * _SUPERSAMPLING]
    texels = (points * card.layout.px_per_mm + np.divide(page.size, 2)) / _TEXTURE_REDUCTION - 0.5
    face = cv2.remap(texture, np.float32(texels), None, cv2.INTER_LINEAR, borderValue=255)
    x, y = np.abs(points / card.layout.square_mm).transpose(2, 0, 1)
    half_rows = card.layout.window_half_rows
    is_window = (x < card_pattern.WINDOW_HALF_LENGTH_SQUARES) & (y < half_rows)
    is_card = (x < 10.5) & (y < half_rows + 4) & ~is_window
    face, alpha = (
        cv2.GaussianBlur(
            cv2.resize(layer, (width, height), interpolation=cv2.INTER_AREA), (0, 0), 0.7
        )
        for layer in (is_card * (25 + 0.8 * face), np.float32(is_card))
    )
    rng = np.random.default_rng(0)

    def draw_card(image):
        noise = 2 * alpha * rng.standard_normal(image.shape, np.float32)
        return np.uint8((image * (1 - alpha) + face + noise + 0.5).clip(0, 255))

    return draw_card


def create_card(pitch_mm, **fields):
    return replace(PrintedCard(CardLayout.from_pitch(pitch_mm)), **fields)
