"""The command `calib`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.options import Json, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_table
from lossbook.flows.options.declare import check_choice
from lossbook.flows.options.groups import CalibOptions
from lossbook.store.errors import InputError
from lossbook.store.formatting import percent, visible
from lossbook.tasks.calibration.tools import TOOLS, round_trip, usage

if TYPE_CHECKING:
    from lossbook.catalog.results import Result
    from lossbook.flows.outcome import Outcome


@with_options(CalibOptions, without="exports", main="data out rows length")
def command(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="Your own .toml file, or gptq, awq, exl2, exl2-measure or concat.")
    ],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to be quantized: a Hub id, a folder or a .gguf file.")
    ] = None,
    tools: Annotated[
        list[str] | None,
        typer.Option("--for", metavar="TOOL", help=f"Also export it for a tool: {', '.join(TOOLS)}. Repeatable."),
    ] = None,
    print_recipe: Annotated[
        bool, typer.Option("--print", help="Print the recipe for you to edit, and build nothing.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Build a calibration set for a quantizer.

    \b
    Examples:
      lossbook calib gptq --tokenizer HuggingFaceTB/SmolLM2-135M --data corpus.jsonl --out set.safetensors
      lossbook calib awq --print > mine.toml
    """
    from lossbook.tasks.calibration.recipe_file import RecipeFile

    if print_recipe:
        print(RecipeFile.find(recipe, Path.cwd()).text(), end="")
        return
    if tokenizer is None:
        raise InputError("A set is made for one tokenizer. Name the model to be quantized with --tokenizer.")
    from lossbook.flows.pipelines.calib import calib_pipeline

    out = options.pop("out")
    out, exports = _files(out and Path(out), tools or [], Path(recipe).stem)
    run_command(
        partial(calib_pipeline, recipe, tokenizer, out=out, exports=exports, **options), show_calibrations, json=json
    )


def _files(out: Path | None, tools: list[str], stem: str) -> tuple[Path | None, dict[str, Path]]:
    """`--out` is the one tool's file; or it is the set, and the exports go beside it."""
    for tool in tools:
        check_choice("for", tool, TOOLS)
    if out is None or out.suffix.lower() == ".safetensors":
        beside = out.with_suffix("") if out else stem
        return out, {tool: Path(f"{beside}.{tool}{TOOLS[tool].suffix}") for tool in tools}
    if not tools:
        raise InputError(f"A set is a .safetensors file, and {out} is not. Change its name, or export with --for TOOL.")
    if len(set(tools)) > 1:
        raise InputError(f"{out} can serve one tool. End --out with .safetensors, and each export goes beside it.")
    return None, {tools[0]: out}


def show_calibrations(outcome: "Outcome", *, brief: bool = False) -> None:
    """Each set with its parts and files, then the overlaps that were checked. In `brief`, a cached set gets a line."""
    for index, result in enumerate(outcome.of_kind("calibration")):
        row = result.row
        title = f"{row['name']}: {row['rows']:,} rows of {row['length']:,} tokens, digest {row['digest'][:12]}"
        if brief and result.entry.cached:
            files = filter(None, [row["file"], *(export["file"] for export in row["exports"])])
            print(visible(", ".join([title, "cached", *(f"in {file}" for file in files)])))
            continue
        print(end="\n" if index else "")
        _show_parts(row, title, _statuses(outcome, result))
        _show_files(row)
    if overlaps := [result.row for result in outcome.of_kind("overlap")]:
        print()
        print_table(
            ["set", "part", "source", "13-grams", "shared"],
            [
                (
                    row["calibration"],
                    row["part"],
                    row["dataset"],
                    f"{row['ngrams']:,}",
                    "-" if row["share"] is None else percent(row["share"], 2),
                )
                for row in overlaps
            ],
            right=["13-grams", "shared"],
        )


def _statuses(outcome: "Outcome", result: "Result") -> list[str]:
    """Whether this run built each part."""
    cached = {record.output.digest for record in outcome.records.values() if record.run_id != outcome.run_id}
    return ["cached" if part.digest in cached else "new" for part in outcome.record(result).inputs["parts"]]


def _show_parts(row: dict[str, Any], title: str, statuses: list[str]) -> None:
    from lossbook.flows.pipelines.parts import listed

    parts = row["parts"]
    print_table(
        ["part", "source", "packer", "rows", "share", "documents", "status", "dropped"],
        [
            (
                part["name"],
                part["source"] or "-",
                part["packer"],
                f"{part['rows']:,}",
                percent(part["rows"] / row["rows"]),
                f"{part['documents']:,}",
                status,
                listed(part["dropped"]) or "-",
            )
            for part, status in zip(parts, statuses, strict=True)
        ],
        title=title,
        right=["rows", "share", "documents"],
    )
    print()
    print_table(["part", "first tokens", "last tokens"], [(one["name"], one["first"], one["last"]) for one in parts])


def _show_files(row: dict[str, Any]) -> None:
    print()
    if row["file"]:
        print(f"Wrote {visible(row['file'])}.")
    elif not row["exports"]:
        print("The set is in the store. Add --out FILE.safetensors for a copy, or --for TOOL to export it.")
    for export in row["exports"]:
        shape = row["rows"], row["length"]
        print(f"Wrote {visible(export['file'])} for {export['tool']}. {round_trip(export, *shape) or ''}".rstrip())
        for line in usage(export["tool"], export["file"], *shape).split("\n"):
            print(f"  {visible(line)}")
