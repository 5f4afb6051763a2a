"""The command `serve`."""

from pathlib import Path
from typing import Any

from lossbook.cli.options import ProjectFile, with_options
from lossbook.cli.output import complain
from lossbook.flows.options.quantizers import RunProjectOptions


@with_options(RunProjectOptions, without="force dry_run quiet")
def command(file: ProjectFile = Path("lossbook.toml"), **options: Any) -> None:
    """Run a project on its schedules, until Ctrl-C.

    Each schedule is a Prefect deployment, and each run reads the project file again.

    \b
    Example:
      lossbook serve lossbook.toml
    """
    from lossbook.flows.backends.environment import no_telemetry

    with no_telemetry():
        from lossbook.flows.project.schedules import serve_project
        from lossbook.flows.public import project_flow

        serve_project(project_flow, file, options, announce=lambda text: complain(text, label=None))
