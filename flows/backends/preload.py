"""Loading what a plan will need first, while the server starts."""

import contextlib

from lossbook.catalog.publish import is_ours, publish
from lossbook.flows.planner import PENDING, JobPlan
from lossbook.store.cache import Cache
from lossbook.store.errors import LossbookError
from lossbook.tasks.models import loaded
from lossbook.tasks.models.placement import runs_a_model
from lossbook.tasks.steps.traces import trace

# Up to this size a model loads in less time than the server needs to start. A larger one waits until the data has
# been read and its first shards cut, so that most faults in the data are found before minutes of loading.
QUICK_MODEL_BYTES = 1 << 30


def preload(plan: JobPlan, cache: Cache) -> None:
    # A model that a step makes is there, and checked, only within a step that takes it.
    calls = [call for call in (*plan.misses, *plan.guesses) if not call.stored_files]
    if cache.early and not is_ours(cache.store):  # while the other process reads, rather than at the end
        publish(cache.store)
    # An error here comes again in the flow, where it counts against its job alone.
    with contextlib.suppress(LossbookError):
        tokenizer = next((call.arguments["tokenizer"] for call in calls if "tokenizer" in call.arguments), None)
        if tokenizer and not cache.early:  # else another process has it
            loaded.encoder(tokenizer)
        first = next((call for call in calls if runs_a_model(call) and call.step is not trace), None)
        if first is None or (PENDING not in first.stored_inputs and all(map(cache.find, first.split()))):
            return
        model, *settings = (first.arguments[name] for name in ("model", "dtype", "placement", "engine"))
        if first is calls[0] or model.size <= QUICK_MODEL_BYTES:
            loaded.engine(model, *settings)
