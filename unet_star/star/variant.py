"""The settings of the algorithm that shape a star, apart from those for resources and stored files."""

from dataclasses import dataclass
from typing import Literal

from unet_star.options import Options


@dataclass(frozen=True)
class Variant:
    """Which variant of the TensorStar method a pass follows. `Options` describes the fields."""

    relu: Literal["triangle", "parallelogram"] = Options.relu
    concat: Literal["preserve", "rename"] = Options.concat
    drop_zero_generators: bool = Options.drop_zero_generators
    is_published: bool = False

    @classmethod
    def of(cls, options: Options) -> "Variant":
        """The variant that the user's options ask for."""
        return cls(options.relu, options.concat, options.drop_zero_generators, options.is_published)
