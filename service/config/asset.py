"""A chain in the plant's register, which may or may not have a camera."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, model_validator

from service.config.catalogue import NamedChain, resolve_chain
from service.config.chain import MAX_LINKS, MAX_PITCH_MM, MIN_LINKS, MIN_PITCH_MM, Chain, ChainKind
from service.config.limits import Limits, LinkLimitPct, WearLimitPct
from service.config.units import parse_length_mm

MAX_TEXT_LENGTH = 200
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH, pattern=r"^[^\x00-\x1f\ufffe\uffff]*$")]
_DEFAULT_LIMITS = Limits()


def _normalize_asset(asset: str) -> str:
    if not asset.split():
        raise ValueError("the asset number is empty")
    return " ".join(asset.split())


def get_asset_key(asset: str) -> str:
    """Returns the value by which asset numbers are compared: without case and extra spaces."""
    return " ".join(asset.split()).casefold()


class Asset(BaseModel, extra="forbid", allow_inf_nan=False, frozen=True):
    """`chain` or `pitch_mm` is required. The catalogue supplies the values that are left out."""

    asset: Annotated[Text, AfterValidator(_normalize_asset)]
    name: Text = Field(default="", description="What it drives, or where it is.")
    chain: Text | None = Field(default=None, description="Its designation, such as ANSI 80.")
    pitch_mm: float = Field(default=0.0, ge=MIN_PITCH_MM, le=MAX_PITCH_MM)
    kind: ChainKind = "roller"
    links: int | None = Field(default=None, ge=MIN_LINKS, le=MAX_LINKS)
    limit_pct: WearLimitPct = _DEFAULT_LIMITS.alarm_pct
    joint_limit_pct: LinkLimitPct = _DEFAULT_LIMITS.joint_pct
    survey_interval_days: int = Field(default=90, ge=1, le=3650)

    @model_validator(mode="before")
    @classmethod
    def _apply_catalogue(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {name: value for name, value in values.items() if value is not None}
        if isinstance(values.get("pitch_mm"), str):
            values["pitch_mm"] = parse_length_mm(values["pitch_mm"])
        designation, pitch_mm = values.get("chain"), values.get("pitch_mm")
        if not (isinstance(designation, str | None) and isinstance(pitch_mm, int | float | None)):
            return values  # the field's own validation reports it
        try:
            named = resolve_chain(designation or None, pitch_mm)
        except ValueError:
            if pitch_mm is None or _is_in_catalogue(designation):
                raise
            named = NamedChain(pitch_mm)  # a maker's own designation
        limit_pct = values.get("limit_pct", named.alarm_pct)
        defaults = {"pitch_mm": named.pitch_mm, "kind": named.kind, "limit_pct": limit_pct}
        if isinstance(limit_pct, int | float) and limit_pct > _DEFAULT_LIMITS.alarm_pct:
            ratio = _DEFAULT_LIMITS.joint_pct / _DEFAULT_LIMITS.alarm_pct
            defaults["joint_limit_pct"] = ratio * limit_pct
        return defaults | values

    def create_chain(self) -> Chain:
        return Chain(self.kind, self.pitch_mm)

    def create_named_chain(self) -> NamedChain:
        warning_pct = self.limit_pct * _DEFAULT_LIMITS.warning_pct / _DEFAULT_LIMITS.alarm_pct
        return NamedChain(self.pitch_mm, None, warning_pct, self.limit_pct, self.kind)


def _is_in_catalogue(designation: str | None) -> bool:
    try:
        return bool(resolve_chain(designation))
    except ValueError:
        return False


class RegisteredChain(Asset, frozen=True):
    id: int
    line: str | None = Field(default=None, description="The line whose camera watches it.")
    simulated: bool = False
