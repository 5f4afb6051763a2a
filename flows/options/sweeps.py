"""The options of `sweep`."""

from typing import Annotated, TypedDict

from lossbook.flows.options.declare import Option
from lossbook.flows.options.groups import CompareOptions, Spec
from lossbook.flows.options.headings import Heading
from lossbook.flows.options.quantizers import QuantizerOptions
from lossbook.tasks.user_code.transforms import Transformed


class SweepSetOptions(TypedDict, total=False):
    """Those of `calib`, under names that the evaluation's have not taken. They hold for every recipe."""

    calibration_data: Annotated[
        Spec | Transformed | None,
        Option(Heading.SET, "The text, for the parts of recipes that name no source.", "SOURCE"),
    ]
    calibration_field: Annotated[str | None, Option(Heading.SET, "The column that has the calibration text.", "NAME")]
    calibration_rows: Annotated[int | None, Option(Heading.SET, "Rows in each set. Default: the recipe's.", "N", 1)]
    calibration_length: Annotated[
        int | None, Option(Heading.SET, "Tokens in a row of a set. Default: the recipe's.", "N", 2)
    ]
    calibration_samples: Annotated[
        int | None, Option(Heading.SET, "Take at most N documents for each part of a recipe.", "N", 1)
    ]


class GridOptions(SweepSetOptions, QuantizerOptions, total=False):
    seeds: Annotated[
        int | None,
        Option(Heading.SET, "Build each recipe with N seeds. Default: 3, or 1 if there is only one recipe.", "N", 1),
    ]
    drop_weights: Annotated[bool, Option(Heading.CACHE, "Delete each quantized model once it is scored, to save disk.")]


class SweepOptions(GridOptions, CompareOptions): ...
