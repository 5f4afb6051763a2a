"""A transform's rows by themselves: as a table, or in a file."""

from typing import Any

from lossbook.flows.execute import pipeline
from lossbook.flows.options.groups import ReadOptions, RunOptions, Spec
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.user_code.transforms import Transformed


class TransformOptions(ReadOptions, RunOptions): ...


@pipeline("transform", TransformOptions)
def transform_pipeline(run: Run, options: TransformOptions, data: Transformed, out: Spec | None = None) -> Deliver:
    """Without `out`, the rows are delivered as an Arrow table."""
    import pyarrow.parquet as pq

    from lossbook.tasks.sources.row_writer import EXTENSIONS, write_rows
    from lossbook.tasks.sources.rows import files_of

    if "field" in options:
        raise InputError("field chooses the text to score, and here all columns are given. Drop it.")
    if target := None if out is None else run.inputs.output(out):
        check_target(target, EXTENSIONS)
    source = run.inputs.source(data)

    def work() -> Any:
        (file,) = files_of(source)
        if target is None:
            return pq.ParquetFile(file.path, arrow_extensions_enabled=True).read()
        if target.suffix.lower() == ".parquet":
            return run.export(source.stored[0][1], target)
        return write_rows(source, Reading(), lambda _: True, target, lambda _: True, run.note)

    table = run.job(run.inputs.name_of(target) if target else source.name, work)
    return lambda _: table
