"""Says which recipe key an unknown name stands for."""

import difflib
from collections.abc import Sequence

from core.recipe.peer_names import PEER_NAMES, Advice
from core.recipe.schema import Recipe

KEYS = tuple(Recipe().by_key())
MIN_LIKENESS = 0.8
"""Enough for a slip of the fingers. Below it, the closest key is most often about something else."""


def advice_on(name: str, accepted: Sequence[str] = KEYS, may_be_mistyped: bool = True) -> str | None:
    """Returns None if no accepted key is likely to be meant. `accepted` has the keys that the command takes."""
    parts = name.strip().lower().replace("-", "_").split(".")
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    if endings[0] in accepted:
        return f"Use {endings[0]}."
    if advice := next((PEER_NAMES[each] for each in endings if each in PEER_NAMES), None):
        return _worded(advice, accepted)
    nearest = [key for key in KEYS if key.endswith(f".{parts[-1]}")]
    if not nearest and may_be_mistyped:
        known = [*KEYS, *PEER_NAMES, *(key.partition(".")[2] for key in KEYS)]
        for ending in (endings[0], parts[-1]):
            for found in difflib.get_close_matches(ending, known, n=1, cutoff=MIN_LIKENESS):
                if found not in KEYS:
                    return advice_on(found, accepted, may_be_mistyped=False)
                # A long section's name alone must not make two keys alike.
                if difflib.SequenceMatcher(None, parts[-1], found.partition(".")[2]).ratio() > 0.6 or len(parts) == 1:
                    return f"The closest key is {found}." if found in accepted else None
    nearest = [key for key in nearest if key in accepted]
    return f"The closest key is {' or '.join(nearest)}." if nearest else None


def _worded(advice: Advice, accepted: Sequence[str]) -> str | None:
    if not advice.keys:  # these are about training
        return advice.caveat if len(accepted) == len(KEYS) else None
    if not (keys := tuple(key for key in advice.keys if key in accepted)):
        return None
    return f"Use {' or '.join(keys)}. {advice.caveat if keys == advice.keys else ''}".strip()


def keys_under(prefixes: tuple[str, ...]) -> list[str]:
    return [key for key in KEYS if key.startswith(prefixes)]
