"""Why work on a unit stopped short. The scheduler reads the cause, and the user the advice."""

from dataclasses import dataclass
from enum import Enum, auto

from unet_star.errors import NoEnclosure, TooWide


class Cause(Enum):
    TIE = auto()  # a margin is within the slack of zero
    MEMORY = auto()  # more memory might decide more
    UNBOUNDED = auto()  # a value may overflow, or leave a function's domain
    TOO_LONG = auto()  # the range is too long for the certified gain, however it was halved
    LOST_WORKER = auto()


@dataclass(frozen=True)
class Stop:
    """Why a unit was left open, with advice for the user."""

    cause: Cause
    advice: str

    @staticmethod
    def of(error: NoEnclosure) -> "Stop":
        return Stop(Cause.MEMORY if isinstance(error, TooWide) else Cause.UNBOUNDED, str(error))


TIE = Stop(Cause.TIE, "some outputs come within rounding of a tie or a limit, where no proof is possible")
TOO_LONG = Stop(Cause.TOO_LONG, "the bounds stayed too wide on short pieces of the range: narrow the perturbation")
OUT_OF_MEMORY = Stop(Cause.MEMORY, "the analysis ran out of memory: raise --memory, or narrow the perturbation")
DIED = Stop(
    Cause.LOST_WORKER, "a worker died several times on the same work, perhaps for lack of memory: lower --memory"
)
