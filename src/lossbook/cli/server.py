"""The commands `server status`, `server stop` and `server ui`."""

import sys
import time
from typing import Annotated

import typer

from lossbook.store.errors import InputError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def server_() -> None:
    """See or stop the local Prefect server.

    lossbook starts and stops it by itself.

    \b
    Example:
      lossbook server status
    """


@app.command()
def status() -> None:
    """Say whether the local server is running.

    \b
    Example:
      lossbook server status
    """
    from lossbook.flows.backends import server

    with server.gate():
        local, clients = server.running(), server.clients()
    if server.users_own_url():
        print("Runs use your own Prefect server, from PREFECT_API_URL or your profile.")
    if local is None:
        print("The local server is not running. It starts when there is something to compute.")
        return
    print(f"The local server is running at {local.url} (process {local.pid}), with {clients} clients.")
    print(
        f"It stops {local.idle_seconds:g} s after its last client has gone. Its password is in {server.password_file()}"
    )


@app.command()
def stop(force: Annotated[bool, typer.Option("--force", help="Stop it even while runs are using it.")] = False) -> None:
    """Stop the local server now.

    \b
    Example:
      lossbook server stop
    """
    from lossbook.flows.backends import server

    print("Stopped the local server." if server.stop(force=force) else "The local server is not running.")


@app.command()
def ui(hold: Annotated[bool, typer.Option("--hold", help="Keep the server up until Ctrl-C.")] = False) -> None:
    """Print the address of Prefect's web UI.

    It starts the local server if need be.

    \b
    Example:
      lossbook server ui --hold
    """
    from lossbook.flows.backends import server

    with server.lease() as local:
        if local is None:
            raise InputError("Runs use your own Prefect server, which has its own UI. Run `prefect dashboard open`.")
        server.wait_until_up(local)
        print(f"Prefect's UI is at {local.url}")
        # Only a terminal is shown the password itself: anything else may be a log.
        shown = f": {server.password_file().read_text()}" if sys.stdout.isatty() else f" is in {server.password_file()}"
        print(f"Password{shown}")
        print(
            "Ctrl-C lets it stop." if hold else f"It stops after {local.idle_seconds:g} s; --hold keeps it.", flush=True
        )
        while hold:
            time.sleep(3600)
