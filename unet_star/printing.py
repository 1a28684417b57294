"""Numbers and lists as text. A bound is rounded outwards, so that what is printed still holds."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

_DIGITS = 11  # beyond these, a figure holds only the noise of float64 sums


def down(value: float, places: int = 4) -> str:
    """The value as text with `places` decimals, rounded down."""
    return _rounded(value, places, ROUND_FLOOR)


def up(value: float, places: int = 4) -> str:
    """The value as text with `places` decimals, rounded up."""
    return _rounded(value, places, ROUND_CEILING)


def _rounded(value: float, places: int, rounding: str) -> str:
    return f"{Decimal(f'{value:.{_DIGITS}g}').quantize(Decimal(10) ** -places, rounding):f}"


def between(ends: Sequence[float] | None, places: int = 4) -> str:
    """A range as "low to high", rounded outwards.

    Equal ends give one value, rounded to nearest; None gives "undefined".
    """
    if ends is None:
        return "undefined"
    if ends[0] == ends[1]:
        return f"{ends[0]:.{places}f}"
    low, high = down(ends[0], places), up(ends[1], places)
    return low if low == high else f"{low} to {high}"


def exact(value: float) -> str:
    """A number that the user gave, such as a strength or a limit, as text with all of its digits."""
    return f"{value:.15g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str], most: int, joint: str = ", ") -> str:
    """Join the first `most` items, followed by "and N more" if there are more."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return joint.join([*items[:most], *more])


def duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
