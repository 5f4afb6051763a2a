"""Flow runs whose process was killed. Prefect leaves them running for ever: never pruned, and holding their slot."""

from datetime import datetime
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Crashed


def unfinished_runs(client: SyncPrefectClient, **conditions: Any) -> list[FlowRun]:
    state = {"type": {"any_": [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]}}
    return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate({"state": state, **conditions}))


def crashes_since(client: SyncPrefectClient, deployment: UUID, since: datetime) -> list[datetime]:
    """When its runs crashed, also those whose process never started."""
    conditions = {"state": {"type": {"any_": [StateType.CRASHED]}}, "deployment_id": {"any_": [deployment]}}
    runs = client.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate(conditions), sort=FlowRunSort.EXPECTED_START_TIME_DESC, limit=5
    )
    return [run.state.timestamp for run in runs if run.state and run.state.timestamp > since]


def mark_crashed(client: SyncPrefectClient, run: FlowRun) -> None:
    """If the run is alive after all, Prefect still takes the state that it ends in."""
    client.set_flow_run_state(run.id, Crashed(message="Its process ended without a word, as after a kill."))
