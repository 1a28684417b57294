"""Changes of contrast that are not linear in their parameter."""

from specs.families.registry import CleanImage, family
from specs.geometry.gamma import Gamma
from specs.phrase import Phrase


@family(
    "gamma low=A high=B [range=L,H]",
    example="low=0.5 high=0.5",
    usual="nnU-Net trains with 0.7 to 1.5 [4].",
)
def gamma(phrase: Phrase, clean: CleanImage) -> Gamma:
    """`L + (H − L)·((image − L)/(H − L))^t` between `L` and `H`, by default each clean channel's least and most."""
    low, high = phrase.interval()
    channels = clean.channels(phrase)
    if low <= 0:
        raise phrase.error(f"an exponent is above 0, and 1 changes nothing; found low={phrase.settings['low']}")
    if "range" not in phrase.settings:
        return Gamma(channels, low, high, [(float(one.min()), float(one.max())) for one in clean.image[channels]])
    least, most = phrase.numbers("range", 2)
    if least >= most:
        raise phrase.error(f"range={phrase.settings['range']} needs its low end first")
    return Gamma(channels, low, high, [(least, most)] * (channels.stop - channels.start))
