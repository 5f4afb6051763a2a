"""The `lossbook` command: its list of commands, and how a process ends."""

import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from lossbook.cli import server
from lossbook.cli.options import Command
from lossbook.cli.output import complain
from lossbook.store.errors import InputError, LossbookError, refuse_secrets

COMMANDS_BY_HEADING = {
    "Score models": ["demo", "eval", "compare", "trace", "filter", "check"],
    "Calibrate and quantize": ["calib", "quantize", "sweep", "register"],
    "Token files": ["tokenize", "decode"],
    "Look at results": ["sql", "report", "lineage"],
    "Run a project": ["init", "run", "serve", "accept", "trust", "server"],
    "Share and look after the store": ["push", "pull", "merge", "gc", "verify", "forget"],
}
# Each is the function `command` in the module of its name. `server` has commands of its own.
COMMANDS = [name for names in COMMANDS_BY_HEADING.values() for name in names if name != "server"]


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """A command's summary is the first line of its docstring."""
        width = max(map(len, self.commands))
        for heading, names in COMMANDS_BY_HEADING.items():
            rows = [(name.ljust(width), str(self.commands[name].help).splitlines()[0]) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


def make_app(chosen: str | None = None) -> typer.Typer:
    """With the `chosen` command alone, if it is one: building the flags of all would slow a cached run."""
    app = typer.Typer(
        name="lossbook",
        cls=Commands,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        callback=lossbook,
    )
    for name in [chosen] if chosen in COMMANDS else COMMANDS:
        command = importlib.import_module(f"lossbook.cli.{name}").command
        app.command(name, cls=Command, short_help=str(command.__doc__).splitlines()[0])(command)
    app.add_typer(server.app, name="server")
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from lossbook.store.steps import library_version

        print(f"lossbook {library_version('lossbook')}")
        raise typer.Exit


def lossbook(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Score and quantize language models, build calibration sets and tokenize corpora. Nothing is computed twice, and
    every result is one SQL query away. `lossbook COMMAND --help` lists a command's options.

    \b
    Example:
      lossbook eval distilbert/distilgpt2 --data notes.txt
      lossbook sql "SELECT model, dataset, perplexity FROM perplexity"
    """


def main() -> NoReturn:
    if not sys.flags.safe_path and sys.path[0] in ("", os.getcwd()):  # noqa: PTH109
        del sys.path[0]  # under `python -m`, a user's own tokenizers.py or datasets/ would shadow our imports
    # With the default, importing torch and Prefect spends a second in the collector. So the first collection waits.
    gc.set_threshold(2_000_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(200_000))
    sys.setswitchinterval(0.0005)  # how long the thread that drives the device may wait for one that writes or sums
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2**20 cycles; numpy's idle threads would spin for 0.1 s
    log = logging.getLogger("lossbook")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.raiseExceptions = False  # or Prefect prints each batch of logs that a dead server did not take
    signal.signal(signal.SIGTERM, _terminate)
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if finalizers := sys.modules.get("multiprocessing.util"):
        finalizers._run_finalizers(0)  # frees the named semaphore of tqdm's lock, or Python reports it as leaked
    # Everything is on disk by now, and tearing down torch and Prefect would take another second.
    os._exit(status)


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        refuse_secrets({"the command": arguments[:1]})
        make_app(arguments[0] if arguments else None)(arguments, prog_name="lossbook")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else 0
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            complain("Stopped. Finished steps and shards are kept; run the same command to go on.", label=None)
        return status
    except (LossbookError, OSError) as error:
        if os.environ.get("LOSSBOOK_DEBUG"):
            traceback.print_exc()
        complain(str(error))
        return 2 if isinstance(error, InputError) else 1
    return 0


def _terminate(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)
