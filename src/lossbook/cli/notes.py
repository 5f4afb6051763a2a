"""The notes of a run, in which many checkpoints may have the same to say."""

from collections import defaultdict
from collections.abc import Collection, Iterable

MAX_NAMED = 5


def once_for_all_models(notes: Iterable[str], models: Collection[str]) -> list[str]:
    """Notes that differ only in the model that they start with become one. Each model's rows keep their own."""
    longest_first = sorted(models, key=len, reverse=True)
    first: dict[tuple[bool, str], str] = {}
    others = defaultdict(list)
    for note in dict.fromkeys(notes):
        model = next((name for name in longest_first if note.startswith((f"{name} ", f"{name}:"))), "")
        said = bool(model), note.removeprefix(model)
        if first.setdefault(said, note) != note:
            others[said].append(model)
    return [f"{note} Likewise for {_named(others[said])}." if others[said] else note for said, note in first.items()]


def _named(models: list[str]) -> str:
    more = len(models) - MAX_NAMED
    return ", ".join(models[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
