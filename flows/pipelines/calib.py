"""`calib`: a recipe's set, its exports, and its overlap with evaluation text."""

import functools
import glob
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from lossbook.flows.inputs import Inputs, name_entry, text_of
from lossbook.flows.options.groups import (
    CalibOptions,
    ReadOptions,
    RecipeOptions,
    Spec,
    check_choice,
    checked,
    listed,
    pick,
)
from lossbook.flows.pipelines.overlap import checked_overlap
from lossbook.flows.pipelines.parts import packed
from lossbook.flows.pipelines.tokens import Vocabulary, vocabulary_of
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner
from lossbook.flows.trust import require_trust, table_requests
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.keys import digest_of, plain
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.calibration.recipe import DATA, Part, Recipe
from lossbook.tasks.calibration.recipe_file import RecipeFile, parse_recipe
from lossbook.tasks.calibration.shares import rows_of_parts
from lossbook.tasks.calibration.tools import TOOLS
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.locate import SHORT_NAMES, Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import token_file
from lossbook.tasks.steps.calibration import assemble, export_set


def calib_request(recipe: Spec, tokenizer: Spec | TokenizerFiles, *, hand_out: bool = False, **given: Any) -> Request:
    options = checked(given, CalibOptions)
    reading = replace(Reading(**pick(options, ReadOptions)), field=options.get("overlap_field"))

    def jobs(inputs: Inputs) -> Iterator[Job]:
        others = [(inputs.source(spec), reading) for spec in listed(options.get("overlap"))]
        yield calibration_job(inputs, recipe, tokenizer, options, others, hand_out=hand_out)

    return Request(command="calib", options=options, arguments={"recipe": recipe, "tokenizer": tokenizer}, jobs=jobs)


def calibration_job(
    inputs: Inputs,
    recipe: Spec,
    tokenizer: Spec | TokenizerFiles,
    options: CalibOptions,
    others: Sequence[tuple[Source, Reading]],
    *,
    hand_out: bool = False,
) -> Job:
    """`others` are checked for overlap. With `hand_out`, the set must be in `out` or the store afterwards."""
    name, data, token_dtype = options.get("name"), options.get("data"), options.get("token_dtype")
    if name is not None and not name.strip():
        raise InputError("--name is empty. Give the set a name, or drop the option.")
    file = RecipeFile.find(text_of(recipe), inputs.base)
    inputs.paths.files.add(file.path)
    label = file.built_in or inputs.name_of(file.path)
    numbers: Mapping[str, Any] = pick(options, RecipeOptions)
    found = replace(read_recipe(inputs, file, label), **numbers)
    every_part = _resolved(found, label, Reading(**pick(options, ReadOptions)))
    parts = [part for part in every_part if part.rows != 0]
    if data is not None and not any(DATA in part.source for part in every_part if part.packer != "random"):
        raise InputError(f"{label} has no part that reads --data. Drop it, or put {DATA} in a part's source.")
    sources = [_source(inputs, file, label, found, part, data) for part in parts]
    named = [source for source in sources if source]
    read = [path for source in [*named, *(other for other, _ in others)] for path in source.files]
    target, targets = _targets(inputs, options.get("out"), options.get("exports") or {}, (file.path, *read))
    files = inputs.tokenizer(tokenizer)
    set_name = name or (inputs.name_of(target) if target else label)
    origin = inputs.origin_of(target or file.path)
    if file.built_in and not target:  # then only its data has a place
        origin = named[0].origin if named else "built-in"
    slot = digest_of(["calibration", set_name, files.name])
    digests = {
        "recipe_digest": digest_of([found.length, [replace(part, source="") for part in parts]]),
        "tokenizer_digest": files.digest,
        "dataset_digest": digest_of([source.digest for source in named]),
    }

    def work(runner: Runner) -> list[Entry]:
        runner.note(
            *(f"The part {part.name} is left out: its share is under one row." for part in every_part if part.rows == 0)
        )
        vocab = vocabulary_of(runner, files)
        built = runner.gather(
            functools.partial(packed, runner, part, source, found.length, files, vocab, token_dtype)
            for part, source in zip(parts, sources, strict=True)
        )
        record = runner(
            assemble(
                parts=[one.output for one in built],
                names=[part.name for part in parts],
                length=found.length,
                tokenizer=files,
                vocabulary=vocab.digest,
            )
        )
        if target:
            runner.export(record.output, target)
        elif hand_out:
            runner.need(record.output)
        body = {
            "name": set_name,
            "origins": {"name": origin, "tokenizer": files.origin},
            "recipe": label,
            "tokenizer": files.name,
            "file": target and inputs.name_of(target),
            "parts": [
                _described(*one) for one in zip(parts, sources, built, record.facts["previews"] or (), strict=False)
            ],
            "exports": [_export(runner, inputs, record.output, files, tool, path) for tool, path in targets.items()],
        }
        entry = Entry(
            kind="calibration",
            slot=slot,
            digest=record.output.digest,
            record_id=record.id,
            cached=runner.is_hit(record, *built),
            body=body | digests | runner.warnings(*files.notes, *(note for one in named for note in one.notes)),
        )
        overlaps = runner.gather(
            functools.partial(_overlap, runner, record.output, set_name, source, files, how, vocab, token_dtype)
            for source, how in others
        )
        names = [
            name_entry(token_file(one, part.field) or one, one.name)
            for part, one in zip(parts, sources, strict=True)
            if one
        ]
        return [*names, name_entry(files, files.name), entry, *(one for entries in overlaps for one in entries)]

    return Job(label=set_name, work=work, slot=slot, inputs=digests)


def read_recipe(inputs: Inputs, file: RecipeFile, label: str) -> Recipe:
    text, folder = file.text(), file.path.parent
    recipe, table = parse_recipe(text, label), tomllib.loads(text)
    parts = enumerate(table.pop("part"))
    tables = [("recipe", label, table), *(("part", f"part[{index}]", part) for index, part in parts)]
    if not (file.built_in or inputs.is_trusted):
        require_trust(file.path, [request for one in tables for request in table_requests(*one, folder)])
    return recipe


def _resolved(recipe: Recipe, label: str, reading: Reading) -> list[Part]:
    """The parts with their numbers of rows, and with the recipe's and the command's options where they have none."""
    parts = []
    for part, rows in zip(recipe.parts, rows_of_parts(recipe, label), strict=True):
        part = replace(part, rows=rows, weight=None, seed=recipe.seed if part.seed is None else part.seed)
        if part.packer != "random":
            options = {key: getattr(part, key) or value for key, value in asdict(reading).items()}
            columns = None if reading.field and not part.columns else part.columns
            part = replace(part, samples=part.samples or recipe.samples, columns=columns, **options)
        parts.append(part)
    return parts


def _source(inputs: Inputs, file: RecipeFile, label: str, recipe: Recipe, part: Part, data: Any) -> Source | None:
    """Paths in a recipe start from its own folder, and --data from the caller's."""
    if part.packer == "random":
        return None
    if isinstance(data, Source) and DATA in part.source:
        if part.source != DATA:
            raise InputError(f"{label}, part {part.name}: it reads {part.source}, so data in memory cannot stand in.")
        return data
    chosen = recipe.data if data is None or isinstance(data, Source) else text_of(data)
    if DATA in part.source and chosen is None:
        raise InputError(f"The recipe {label} needs --data. {recipe.description}".strip())
    spec = part.source.replace(DATA, chosen or "")
    from_caller = data is not None and part.source.startswith(DATA)
    if not (from_caller or spec.startswith(("hf:", "~")) or (spec, "calibrate") in SHORT_NAMES):
        folder = os.path.relpath(file.path.parent, inputs.base)
        is_glob = re.search(r"[*?\[]", spec) and not os.path.exists(file.path.parent / spec)  # noqa: PTH110
        spec = str(Path(glob.escape(folder) if is_glob else folder, spec))
    try:
        return inputs.source(spec, "calibrate")
    except InputError as error:
        raise InputError(f"{label}, part {part.name}: {error}") from None


def _targets(
    inputs: Inputs, out: Spec | None, exports: Mapping[str, Spec], read: tuple[Path, ...]
) -> tuple[Path | None, dict[str, Path]]:
    target = None if out is None else inputs.output(out)
    if target:
        check_target(target, (".safetensors",), inputs=read)
    targets = {tool: inputs.output(spec) for tool, spec in exports.items()}
    for tool, path in targets.items():
        check_choice("for", tool, TOOLS)
        check_target(path, (TOOLS[tool].suffix,), inputs=read)
    return target, targets


def _export(
    runner: Runner, inputs: Inputs, made: Stored, tokenizer: TokenizerFiles, tool: str, path: Path
) -> dict[str, Any]:
    record = runner(export_set(calibration=made, form=TOOLS[tool].form, suffix=TOOLS[tool].suffix, tokenizer=tokenizer))
    runner.export(record.output, path)
    return {"tool": tool, "file": inputs.name_of(path), "digest": record.output.digest, **record.facts}


def _overlap(
    runner: Runner,
    made: Stored,
    name: str,
    source: Source,
    tokenizer: TokenizerFiles,
    reading: Reading,
    vocab: Vocabulary,
    token_dtype: str | None,
) -> list[Entry]:
    try:
        return checked_overlap(
            runner, made, name, source, tokenizer, reading, vocabulary=vocab, token_dtype=token_dtype
        )
    except InputError as error:
        raise InputError(f"--overlap: {error}".replace("--field", "--overlap-field")) from None


def _described(part: Part, source: Source | None, record: Record, preview: list[str]) -> dict[str, Any]:
    apart = ("name", "source", "packer", "rows")
    given = {one.name: getattr(part, one.name) for one in fields(part) if getattr(part, one.name) != one.default}
    return {
        "name": part.name,
        "source": source and source.name,
        "packer": part.packer,
        "rows": record.output.count,
        "documents": record.facts["documents"],
        "dropped": record.facts["dropped"],
        "first": preview[0],
        "last": preview[1],
        "options": {key: plain(value) for key, value in given.items() if key not in apart},
    }
