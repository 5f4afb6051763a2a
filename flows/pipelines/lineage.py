"""`lineage`: from what the user typed to its trees."""

import contextlib
from pathlib import Path

from lossbook.catalog.lineage import Lineage, lineage_of
from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import Spec
from lossbook.store.errors import LossbookError
from lossbook.store.folder import Store
from lossbook.store.hashing import file_digest


def lineage_for(reference: str, folder: Spec | None) -> Lineage:
    """A path is looked up by its bytes, so it is found whatever it was called when it was used."""
    inputs = Inputs(Store.find(folder).require(), Path.cwd(), {"allow_pickle": True})
    path, digests = inputs.path(reference), []
    if path.is_file():
        digests.append(file_digest(path))
    for locate in (inputs.model, inputs.source) if path.exists() else ():
        with contextlib.suppress(LossbookError):
            digests.append(locate(path).digest)
            break
    return lineage_of(inputs.store, reference, digests)
