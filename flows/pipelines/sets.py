"""From a recipe to its calibration set, the set's exports, and its overlap with evaluation text."""

import glob
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

from lossbook.flows.inputs import Inputs, SourceSpec, name_entry, text_of
from lossbook.flows.options.declare import check_choice, pick
from lossbook.flows.options.groups import CalibOptions, ReadOptions, RecipeOptions, Spec
from lossbook.flows.pipelines.overlap import checked_overlap
from lossbook.flows.pipelines.parts import packed
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.run import Run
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
from lossbook.tasks.user_code.transforms import Transformed


@dataclass(frozen=True)
class NamedSet:
    rows: Stored
    name: str
    entries: Sequence[Entry] = ()  # that name it and its inputs, if this run has built it


@dataclass(frozen=True, kw_only=True)
class SetBuild:
    """A recipe with its sources, its tokenizer and its files, checked as far as can be without doing any work."""

    name: str
    origin: str
    recipe: str  # as it is shown
    length: int
    parts: list[tuple[Part, Source | None]]
    left_out: list[Part]
    tokenizer: TokenizerFiles
    token_dtype: str | None
    target: Path | None
    exports: dict[str, Path]  # by tool
    others: Sequence[tuple[Source, Reading]]  # to check for overlap

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        recipe: Spec,
        tokenizer: Spec | TokenizerFiles,
        options: CalibOptions,
        others: Sequence[tuple[Source, Reading]] = (),
    ) -> "SetBuild":
        name, data = options.get("name"), options.get("data")
        if name is not None and not name.strip():
            raise InputError("--name is empty. Give the set a name, or drop the option.")
        file = RecipeFile.find(text_of(recipe), inputs.base)
        inputs.paths.files.add(file.path)
        label = file.built_in or inputs.name_of(file.path)
        numbers: Mapping[str, Any] = pick(options, RecipeOptions)
        found = replace(read_recipe(inputs, file, label), **numbers)
        every_part = _resolved(found, label, Reading(**pick(options, ReadOptions)))
        if data is not None and not any(DATA in part.source for part in every_part if part.packer != "random"):
            raise InputError(f"{label} has no part that reads --data. Drop it, or put {DATA} in a part's source.")
        parts = [(part, _source(inputs, file, label, found, part, data)) for part in every_part if part.rows != 0]
        sources = [source for _, source in parts if source]
        read = [path for source in [*sources, *(other for other, _ in others)] for path in source.files]
        target, exports = _targets(inputs, options.get("out"), options.get("exports") or {}, (file.path, *read))
        origin = inputs.origin_of(target or file.path)
        if file.built_in and not target:  # then only its data has a place
            origin = sources[0].origin if sources else "built-in"
        return cls(
            name=name or (inputs.name_of(target) if target else label),
            origin=origin,
            recipe=label,
            length=found.length,
            parts=parts,
            left_out=[part for part in every_part if part.rows == 0],
            tokenizer=inputs.tokenizer(tokenizer),
            token_dtype=options.get("token_dtype"),
            target=target,
            exports=exports,
            others=others,
        )

    @property
    def digests(self) -> dict[str, str]:
        parts = [replace(part, source="", transform=None, arguments=None) for part, _ in self.parts]
        return {
            "recipe_digest": digest_of([self.length, parts]),
            "tokenizer_digest": self.tokenizer.digest,
            "dataset_digest": digest_of([source.digest for _, source in self.parts if source]),
        }

    def report(self, run: Run, *, hand_out: bool = False) -> NamedSet:
        """Build it, write its files, check it for overlap, and name it."""
        made = self.build(run)
        run.need(*[made.rows] if hand_out and not self.target else ())
        run.add(*made.entries)
        for source, reading in self.others:
            run.add(*self._overlap(run, made.rows, source, reading))
        return made

    def build(self, run: Run) -> NamedSet:
        inputs, tokenizer = run.inputs, self.tokenizer
        run.asking(slot := digest_of(["calibration", self.name, tokenizer.name]), self.digests)
        run.warn(*(f"The part {part.name} is left out: its share is under one row." for part in self.left_out))
        vocab = vocabulary_of(run, tokenizer)
        built = [packed(run, *one, self.length, tokenizer, vocab, self.token_dtype) for one in self.parts]
        record = run.step(
            assemble(
                parts=[one.output for one in built],
                names=[part.name for part, _ in self.parts],
                length=self.length,
                tokenizer=tokenizer,
                vocabulary=vocab.digest,
            )
        )
        if self.target:
            run.export(record.output, self.target)
        described = zip(self.parts, built, record.facts["previews"], strict=True)
        body = {
            "name": self.name,
            "origins": {"name": self.origin, "tokenizer": tokenizer.origin},
            "recipe": self.recipe,
            "tokenizer": tokenizer.name,
            "file": self.target and inputs.name_of(self.target),
            "parts": [_described(*part, rows, preview) for part, rows, preview in described],
            "exports": [_export(run, record.output, tokenizer, tool, path) for tool, path in self.exports.items()],
        }
        sources = [(part, source) for part, source in self.parts if source]
        entry = Entry(
            kind="calibration",
            slot=slot,
            digest=record.output.digest,
            record_id=record.id,
            cached=run.is_hit(record, *built),
            body=body
            | self.digests
            | run.warnings(*tokenizer.notes, *(text for _, one in sources for text in one.notes)),
        )
        names = [name_entry(token_file(source, part.field) or source, source.name) for part, source in sources]
        return NamedSet(record.output, self.name, [*names, name_entry(tokenizer, tokenizer.name), entry])

    def _overlap(self, run: Run, rows: Stored, source: Source, reading: Reading) -> list[Entry]:
        vocab = vocabulary_of(run, self.tokenizer)
        try:
            return checked_overlap(
                run, rows, self.name, source, self.tokenizer, reading, vocabulary=vocab, token_dtype=self.token_dtype
            )
        except InputError as error:
            raise InputError(f"--overlap: {error} For that source, --field is --overlap-field.") from None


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
    if part.packer == "random":
        return None
    spec, place = _spec(inputs, file, label, recipe, part, data), f"{label}, part {part.name}"
    reading = Reading(**{one.name: getattr(part, one.name) for one in fields(Reading)})
    try:
        return inputs.source(inputs.declared(place, file.path.parent, spec, part, reading), "calibrate")
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _spec(inputs: Inputs, file: RecipeFile, label: str, recipe: Recipe, part: Part, data: Any) -> SourceSpec:
    """Paths in a recipe start from its own folder, and --data from the caller's."""
    is_object = isinstance(data, Source | Transformed)
    if is_object and DATA in part.source:
        if part.source != DATA:
            raise InputError(f"{label}, part {part.name}: it reads {part.source}, so only a path can stand for {DATA}.")
        return cast(SourceSpec, data)
    chosen = recipe.data if data is None or is_object else text_of(data)
    if DATA in part.source and chosen is None:
        raise InputError(f"The recipe {label} needs --data. {recipe.description}".strip())
    spec = part.source.replace(DATA, chosen or "")
    from_caller = data is not None and part.source.startswith(DATA)
    if not (from_caller or spec.startswith(("hf:", "~")) or (spec, "calibrate") in SHORT_NAMES):
        folder = os.path.relpath(file.path.parent, inputs.base)
        is_glob = re.search(r"[*?\[]", spec) and not os.path.exists(file.path.parent / spec)  # noqa: PTH110
        spec = str(Path(glob.escape(folder) if is_glob else folder, spec))
    return spec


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


def _export(run: Run, made: Stored, tokenizer: TokenizerFiles, tool: str, path: Path) -> dict[str, Any]:
    record = run.step(
        export_set(calibration=made, form=TOOLS[tool].form, suffix=TOOLS[tool].suffix, tokenizer=tokenizer)
    )
    run.export(record.output, path)
    return {"tool": tool, "file": run.inputs.name_of(path), "digest": record.output.digest, **record.facts}


def _described(part: Part, source: Source | None, record: Record, preview: list[str]) -> dict[str, Any]:
    apart = ("name", "source", "transform", "arguments", "packer", "rows")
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
