"""The step that runs a user's transform."""

from dataclasses import replace

from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.steps import Call, Output, step
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Tally
from lossbook.tasks.user_code.transforms import Code, Feed


@step(version=1)
def transform(
    store: Store, *, source: Source, reading: Reading, code: Code, arguments: dict[str, str], digest: str
) -> Output:
    """`arguments` are as they are shown, and `digest` covers their values too."""
    from lossbook.tasks.sources.made_rows import store_rows
    from lossbook.tasks.sources.rows import read_rows
    from lossbook.tasks.sources.tokenized import lists_of_integers

    feed = Feed(read_rows(source, reading, tally := Tally()))
    with code.transform.active():
        rows, schema = store_rows(store, feed.through(code), code.transform.name, lambda: feed.place)
    return Output(rows, facts=tally.facts() | {"schema": lists_of_integers(schema)})


def transform_call(source: Source, code: Code, reading: Reading | None = None) -> Call:
    reading = replace(reading or Reading(), field=None)  # the text column is one of those that it yields
    return transform(
        source=source, reading=reading, code=code, arguments=code.arguments(), digest=digest_of(code.parts)
    )
