"""`check`."""

from typing import Any, Unpack

from lossbook.api.calls import InMemory
from lossbook.flows.options.groups import CheckOptions
from lossbook.flows.pipelines.check import check_model
from lossbook.tasks.engines.check_report import Check

__all__ = ["Check", "check"]


def check(model: Any, **options: Unpack[CheckOptions]) -> Check:
    """Score a few windows by the plain path and by each fast one. See `passed`, and print the result for the report."""
    with InMemory() as objects:
        return check_model(objects.model(model, None), **objects.options(options))
