"""`register`: the lineage across a quantizer or trainer, which lossbook cannot see for itself."""

from collections.abc import Mapping

from lossbook.catalog.lookups import calibration_named
from lossbook.flows.execute import pipeline
from lossbook.flows.options.groups import RegisterOptions, Spec
from lossbook.flows.pipelines.registration import last_registration, registration
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest
from lossbook.tasks.calibration.recipe_file import BUILT_IN
from lossbook.tasks.models.locate import ModelFiles


@pipeline("register", RegisterOptions)
def register_pipeline(
    run: Run,
    options: RegisterOptions,
    model: Spec | ModelFiles,
    base: Spec | None = None,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    files, beneath = run.inputs.model(model), None if base is None else run.inputs.model(base)

    def register() -> None:
        used = named_set(run, calibration)
        run.add(*registration(run, files, name=name, base=beneath, calibration=used, tags=tags or {}, corrects=True))

    run.job(f"register {files.name}", register)


def registered_calibration(run: Run, model: ModelFiles) -> tuple[Stored, str] | None:
    """The set that a model is registered with, and its name, if it was built in this store."""
    body = last_registration(run, model)
    if "calibration_digest" not in body:
        return None
    for record in run.records.values():
        if record.output.digest == body["calibration_digest"]:
            return record.output, body["calibration"]
    return calibration_named(run.cache.store, body["calibration_digest"])


def named_set(run: Run, spec: Spec | None) -> tuple[str, str] | None:
    """Its digest and its name."""
    if spec is None:
        return None
    for entry in run.done.entries:  # a set that this very run has built is not in the catalog yet
        if entry.kind == "calibration" and entry.body["name"] == spec:
            return entry.digest, entry.body["name"]
    inputs = run.inputs
    path = inputs.path(spec)
    if path.suffix == ".toml" and (found := calibration_named(inputs.store, inputs.name_of(path), own=True)):
        return found[0].digest, found[1]  # a set without a file or a name is called after its recipe
    digest = file_digest(path) if path.is_file() else None
    if found := calibration_named(inputs.store, digest or str(spec), own=spec in BUILT_IN):
        return found[0].digest, found[1]
    if digest is None:
        raise InputError(f"{spec} is neither a file nor a calibration set of this store. See the view `calibrations`.")
    inputs.notes.append(f"{spec} was not built in this store, so only its digest is known, and no overlap is checked.")
    return digest, inputs.name_of(path)
