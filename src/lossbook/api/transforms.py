"""`transform`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, Unpack, overload

from lossbook.api.calls import outcome_of
from lossbook.flows.options.groups import Data, Spec
from lossbook.flows.pipelines.transform import TransformOptions, transform_pipeline
from lossbook.store.errors import InputError
from lossbook.tasks.user_code.transforms import Transform, Transformed

if TYPE_CHECKING:
    import pyarrow as pa

P = ParamSpec("P")
Function: TypeAlias = Callable[Concatenate[Iterator[dict[str, Any]], P], Iterable[Mapping[str, Any]]]
Decorated: TypeAlias = Callable[Concatenate[Data, P], "TransformedData"]


class TransformedData(Transformed):
    """What calling a transform gives. It serves wherever data does, and is computed when it is first needed."""

    def table(self, **options: Unpack[TransformOptions]) -> "pa.Table":
        """The rows. The options say how the source is read, and where results are kept: `store`, `remote`."""
        return outcome_of(transform_pipeline, self, **options).delivered

    def write(self, out: Spec, **options: Unpack[TransformOptions]) -> Path:
        """Write the rows as .parquet, .jsonl, .json, .csv or .tsv, and return that path."""
        outcome_of(transform_pipeline, self, out, **options)
        return Path(out).expanduser().absolute()


@overload
def transform(function: Function[P], *, version: str | None = None) -> Decorated[P]: ...
@overload
def transform(*, version: str | None = None) -> Callable[[Function[P]], Decorated[P]]: ...
def transform(function: Any = None, *, version: str | None = None) -> Any:
    """Turn a generator over rows, which are dicts, into a function from data to data that is cached and traced.

    It runs again when its source, its arguments, its code or what that reads has changed. A value that cannot be keyed
    needs `version`: a string that you change whenever that value changes. `__wrapped__` is the plain function.
    """
    if not (version is None or (isinstance(version, str) and version)):
        raise InputError(f'The version is {version!r}. Give a string, as in version="1".')
    if function is None:
        return functools.partial(transform, version=version)
    if not callable(function):
        raise InputError(f'transform takes a function, not a {type(function).__name__}. A version goes as version="1".')
    declared = Transform(function, version)

    @functools.wraps(function)
    def apply(data: Data, /, *values: Any, **named: Any) -> TransformedData:
        return TransformedData(declared, data, declared.bound(values, named))

    vars(apply)["transform"] = declared  # for a project that names it
    return apply
