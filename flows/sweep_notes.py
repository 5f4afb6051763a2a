"""The notes of a sweep, whose models mostly have the same to say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from lossbook.catalog.results import Result


def once_for_each_scheme(notes: Iterable[str], results: Sequence[Result]) -> list[str]:
    """Notes that differ only in which model of a scheme they name become one. Each model's rows keep their own."""
    sweeps = (result.entry.body for result in results if result.entry.kind == "sweep")
    schemes = {build["model"]: f"{body['base']} {body['scheme']}" for body in sweeps for build in body["builds"]}
    names, alike = sorted(schemes, key=len, reverse=True), defaultdict(list)
    for note in notes:
        name = next((name for name in names if name in note), None)
        alike[note.replace(name, schemes[name]) if name else note].append(note)
    return [f"{shared} (For {len(some)} models.)" if some[1:] else some[0] for shared, some in alike.items()]
