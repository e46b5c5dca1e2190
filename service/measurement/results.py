"""A frame's results, as the commands print them and the API serves them. Fields are JSON keys."""

from pydantic import BaseModel, ConfigDict, Field

from models.detection.pins import Pins
from service.geometry.spacing import Spacings
from service.rules.limits import Verdict


class Pin(BaseModel):
    """The rim of a pin's end face, in pixels whose centres lie at whole numbers."""

    x: float
    y: float
    a: float = Field(description="Semi-major axis.")
    b: float = Field(description="Semi-minor axis.")
    theta: float = Field(description="Radians from +x towards +y, in (-pi/2, pi/2].")
    score: float
    visibility: float = Field(description="Fraction of the ellipse inside the frame.")
    patch_id: int = Field(description="The 512 px cell that holds the centre, row by row.")
    sigma_px: float = Field(description="Standard deviation of the centre along one axis.")


class Spacing(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    start: int = Field(serialization_alias="from", description="Index into `pins`.")
    to: int
    pitches: int = Field(description="More than 1 where pins between were not seen.")
    mm: float
    u_mm: float = Field(description="Half-width of the 95 % interval.")
    outer: bool = Field(description="An outer link that served as the scale reference.")


class Detection(BaseModel):
    source: str
    pins: list[Pin]


class Measurement(BaseModel):
    source: str
    valid: bool
    reason: str | None = Field(description="Why the frame is not valid.")
    pins: list[Pin] = Field(description="In order along the chain; all detections if not valid.")
    spacings: list[Spacing] = []
    elongation_pct: float | None = None
    u_pct: float | None = None
    correction_pct: float | None = Field(
        default=None, description="Scale correction from the outer links."
    )

    _relative: Spacings | None = None  # for a line to apply its own estimate of the scale

    def find_link_at(self, x: float, y: float) -> int | None:
        """Returns the index of the one-pitch spacing at the pixel (`x`, `y`), or None."""
        centers = [complex(pin.x, pin.y) for pin in self.pins]
        for spacing in self.spacings:
            start, end = centers[spacing.start], centers[spacing.to]
            position = (complex(x, y) - start) / (end - start)
            if spacing.pitches == 1 and 0 <= position.real < 1 and abs(position.imag) < 0.5:
                return spacing.start
        return None


class RelativeElongation(BaseModel):
    """Of a new chain, these are the parameters `reference_pct` and `reference_u_pct`."""

    relative_pct: float | None = Field(
        default=None, description="Elongation over the outer links: wear plus the clearance."
    )
    relative_u_pct: float | None = None


class PhotoMeasurement(RelativeElongation, Measurement):
    verdict: Verdict = Field(description="Of the stretch in the photo, not of the whole chain.")
    reasons: list[str]
    advice: list[str] = Field(description="How to take a photo with a smaller uncertainty.")


class BandResult(BaseModel):
    x: float
    y: float
    length: float
    height: float
    theta: float


class DefectResult(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    kind: str = Field(serialization_alias="class")
    score: float
    start: float = Field(
        description="Pixels along the band, from the end that `theta` points away from."
    )
    end: float


class Surface(BaseModel):
    source: str
    band: BandResult | None
    reason: str | None = None
    defects: list[DefectResult] = Field(default=[])


def to_pin_results(pins: Pins) -> list[Pin]:
    columns = pins.ellipses, pins.score, pins.visibility, pins.patch_id, pins.sigma_px
    names = list(Pin.model_fields)
    return [
        Pin(**dict(zip(names, (*ellipse, *rest), strict=True)))
        for ellipse, *rest in zip(*(column.tolist() for column in columns), strict=True)
    ]
