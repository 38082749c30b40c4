"""The fewest patients that must stand behind whatever leaves a site."""

from dataclasses import dataclass

FEWEST_PATIENTS = 5


@dataclass(frozen=True)
class Floor:
    patients: int = 1
    """With one, everything leaves exactly."""
    is_repeat: bool = False
    """Whether an earlier run had sums of nearly the same patients, to subtract from these."""
    hidden: tuple[int, ...] = ()
    """Classes that stay out of the closed form, however many patients have them here."""
