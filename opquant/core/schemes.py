"""Schemes: the precision that a user asks for."""

from dataclasses import dataclass

from opquant.core.formats import Granularity

FLOAT = "float"  # stands for no scheme in a recipe, since TOML has no null


@dataclass(frozen=True)
class Scheme:
    """Bits for activations and weights. `None` leaves them in the backend's own floating point."""

    name: str
    activation_bits: int | None
    weight_bits: int | None
    granularity: Granularity = Granularity.CHANNEL
    block_size: int | None = None  # None takes the first that the table offers and the layer allows
    dynamic: bool = False  # whether activations get their scales at run time
    other_bits: int | None = None  # for a product's second activation, such as a cache; None is `activation_bits`

    def __str__(self) -> str:
        return self.name


# The default. A target that has `choose_schemes` then gives each op one of its schemes, and any other takes "8a8w".
AUTO = Scheme("auto", 8, 8)
