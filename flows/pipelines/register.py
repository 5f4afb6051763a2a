"""`register`: the lineage across a quantizer or trainer, which lossbook cannot see for itself."""

from collections.abc import Mapping
from typing import Any

from lossbook.catalog.lookups import calibration_named
from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import RegisterOptions, Spec, checked
from lossbook.flows.pipelines.registration import last_registration, registration
from lossbook.flows.planner import PENDING
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.hashing import file_digest
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles


def register_request(
    model: Spec | ModelFiles,
    *,
    base: Spec | None = None,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **given: Any,
) -> Request:
    def jobs(inputs: Inputs) -> list[Job]:
        files = inputs.model(model)
        beneath = None if base is None else inputs.model(base)

        def work(runner: Runner) -> list[Entry]:
            used = named_set(runner, inputs, calibration)
            return registration(
                runner, inputs, files, name=name, base=beneath, calibration=used, tags=tags or {}, corrects=True
            )

        return [Job(label=f"register {files.name}", work=work)]

    arguments = {"model": model, "base": base, "calibration": calibration, "name": name, "tags": tags}
    return Request(command="register", options=checked(given, RegisterOptions), arguments=arguments, jobs=jobs)


def registered_calibration(runner: Runner, model: ModelFiles) -> tuple[Stored, str] | None:
    """The set that a model is registered with, and its name, if it was built in this store."""
    body = last_registration(runner, model)
    if "calibration_digest" not in body:
        return None
    if body["calibration_digest"] == PENDING.digest:
        return PENDING, body["calibration"]
    for record in list(runner.records.values()):
        if record.output.digest == body["calibration_digest"]:
            return record.output, body["calibration"]
    return calibration_named(runner.cache.store, body["calibration_digest"])


def named_set(runner: Runner, inputs: Inputs, spec: Spec | None) -> tuple[str, str] | None:
    """Its digest and its name."""
    if spec is None:
        return None
    for entry in runner.entries:  # a set that this very run has built is not in the catalog yet
        if entry.kind == "calibration" and entry.body["name"] == spec:
            return entry.digest, entry.body["name"]
    path = inputs.path(spec)
    if path.suffix == ".toml" and (found := calibration_named(inputs.store, inputs.name_of(path))):
        return found[0].digest, found[1]  # a set without a file or a name is called after its recipe
    digest = file_digest(path) if path.is_file() else None
    if found := calibration_named(inputs.store, digest or str(spec)):
        return found[0].digest, found[1]
    if digest is None:
        raise InputError(f"{spec} is neither a file nor a calibration set of this store. See the view `calibrations`.")
    inputs.notes.append(f"{spec} was not built in this store, so only its digest is known, and no overlap is checked.")
    return digest, inputs.name_of(path)
