"""The options of `sweep`."""

from typing import Annotated, TypedDict

from lossbook.flows.options.declare import Option
from lossbook.flows.options.groups import CompareOptions, Spec
from lossbook.flows.options.quantizers import QuantizerOptions
from lossbook.tasks.user_code.transforms import Transformed


class SweepSetOptions(TypedDict, total=False):
    """Those of `calib`, under names that the evaluation's have not taken. They hold for every recipe."""

    calibration_data: Annotated[
        Spec | Transformed | None, Option("The text of the recipes that take --data.", "SOURCE")
    ]
    calibration_field: Annotated[str | None, Option("As --field, for the recipes' sources.", "NAME")]
    calibration_rows: Annotated[int | None, Option("Rows in each set. Default: the recipe's.", "N", 1)]
    calibration_length: Annotated[int | None, Option("Tokens in a row of a set. Default: the recipe's.", "N", 2)]
    calibration_samples: Annotated[int | None, Option("Stop at N documents in each part of a recipe.", "N", 1)]


class GridOptions(SweepSetOptions, QuantizerOptions, total=False):
    seeds: Annotated[
        int | None, Option("Build each recipe with N seeds. Default: 3, or 1 if there is only one recipe.", "N", 1)
    ]
    drop_weights: Annotated[bool, Option("Drop each model's weights once it is scored, so that one is kept at a time.")]


class SweepOptions(GridOptions, CompareOptions): ...
