"""How a model is run in the clinic, which is what has to be verified."""

from dataclasses import asdict, dataclass
from typing import Any

from onnx_ops import Model, load_model


@dataclass(frozen=True)
class Deployment:
    output: str | None = None  # the one to segment by, of a model with several

    def stated(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Deployment, name)}

    def of(self, model: Model) -> Model:
        return load_model(model, self.output)
