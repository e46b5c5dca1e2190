"""What is known of a chain that is photographed or filmed with no calibration."""

from dataclasses import dataclass, field

from service.config.catalogue import NamedChain
from service.config.chain import Chain
from service.config.drive import Drive
from service.config.limits import Limits
from service.config.scale_inputs import ScaleInputs


@dataclass(frozen=True)
class HandheldConfig:
    """Raises `ValueError` if `scale` is impossible for the chain."""

    named_chain: NamedChain
    drive: Drive = field(default_factory=Drive)
    scale: ScaleInputs = field(default_factory=ScaleInputs)

    def __post_init__(self) -> None:
        self.scale.validate_for_chain(self.chain)

    @property
    def chain(self) -> Chain:
        """The chain without a pin diameter, since a head's size may differ from its pin's."""
        named = self.named_chain
        return Chain(named.kind, named.pitch_mm, outer_link_mm=self.scale.outer_link_mm)

    @property
    def limits(self) -> Limits:
        return Limits.from_named_chain(self.named_chain).restrict_to_drive(self.drive)
