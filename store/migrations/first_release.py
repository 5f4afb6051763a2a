"""The entries of format 1: they get origins, and warnings for the faults that format 2 corrected."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lossbook.store.folder import DEFAULT_NAME
from lossbook.store.migrations.faults import warning_of
from lossbook.store.records import Record
from lossbook.store.runs import StoredRun

Json = dict[str, Any]
Occurrence = tuple[str, str, str]  # the store, a model's name and its digest
MARK = "first_release"  # in the head of a run that has been rewritten
GGUF_WITH_SETTINGS = re.compile(r"llama|gemma[2-4]|phi3|qwen|stablelm|starcoder2|nemotron|lfm2|minimax|falcon")
LLM_C_HEADER_ID = 55432  # a larger vocabulary let that header pass for ids


def is_first_release(run: StoredRun) -> bool:
    return "root" not in run.head or MARK in run.head


class Origins:
    """Format 1 has only a model's path as it was typed. Where nothing shows more, that end of a path is its origin."""

    def __init__(self, store_root: Path) -> None:
        self._project = store_root.parent if store_root.name == DEFAULT_NAME else None
        self._later: dict[Occurrence, str] = {}  # where format 2 first saw those bytes
        self._elsewhere: set[str] = set()  # names that format 2 has given to paths outside the project
        self._hosts: dict[Occurrence, str] = {}
        self._last_hosts: dict[tuple[str, str], str] = {}  # by store and name

    def see(self, run: StoredRun, entries: list[Json]) -> None:
        """Each run, oldest first."""
        for entry in (one for one in entries if one["kind"] == "model"):
            occurrence = store, name, _ = run.merged_from, entry["body"]["name"], entry["digest"]
            if is_first_release(run):
                self._hosts[occurrence] = self._last_hosts[store, name] = run.head["host"]
            elif origin := entry["body"].get("origins", {}).get("name"):
                self._later.setdefault(occurrence, origin)
                project = run.head["root"].rpartition("/")[0]
                if not store and origin.endswith(f"/{name}") and not origin.startswith(f"{project}/"):
                    self._elsewhere.add(name)

    def added_to(self, entries: list[Json], store: str) -> list[Json]:
        models = (one for one in entries if one["kind"] == "model")
        typed = {(one["body"]["name"], one["digest"]): one["body"].get("location") or "" for one in models}

        def origins(entry: Json) -> Iterator[tuple[str, str]]:
            body = entry["body"]
            roles = {"name": entry["digest"]} if entry["kind"] == "model" else {}
            roles |= {role: body.get(f"{role}_digest", "") for role in ("model", "reference") if role in body}
            for role, digest in roles.items():
                yield role, self._of((store, body[role], digest), typed.get((body[role], digest), ""))
            names = {"dataset": body.get("dataset"), "tokenizer": body.get("options", body).get("tokenizer")}
            yield from ((role, name) for role, name in names.items() if name and name.startswith("hf:"))

        def with_origins(entry: Json) -> Json:
            found = {} if "origins" in entry["body"] else dict(origins(entry))
            return entry | {"body": entry["body"] | {"origins": found}} if found else entry

        return list(map(with_origins, entries))

    def _of(self, occurrence: Occurrence, typed: str) -> str:
        store, name, _ = occurrence
        if typed.startswith("hf:"):
            return f"hf:{name}" if typed.startswith(f"hf:{name.partition('@')[0]}") else typed.rpartition("@")[0]
        if name.startswith("hf:"):
            return name
        if occurrence in self._later:
            return self._later[occurrence]
        # Unless --name was given, the name is right from the project, wherever the command was typed.
        path = name if typed and name.endswith(typed.lstrip("./")) else typed
        if occurrence in self._hosts and self._hosts[occurrence] != self._last_hosts[store, name]:
            return f"{self._hosts[occurrence]}:{path}"
        if self._project and path and not store:
            whole = self._project / path
            if name in self._elsewhere or whole.exists() or ("/" in path and whole.parent.is_dir()):
                return str(whole)
        return path


class Corrections:
    """What the first release may have got wrong, as far as its records and entries show."""

    def __init__(self, records: Collection[Record]) -> None:
        own_files = {Path(artifact.file).stem for record in records for artifact in record.made}
        self._token_files = defaultdict[str, list[Json | None]](list)  # by digest; None for a file of our own
        self._amended: set[str] = set()  # models of which loading now applies more than transformers does
        self._rounded: dict[str, str] = {}  # dtypes, by score id
        for record in records:
            given = record.parameters
            if record.step == "read_token_file":
                for file in record.inputs.get("file", ()):
                    is_ours = given.get("written_for") is not None or file.digest in own_files
                    self._token_files[file.digest].append(None if is_ours else given)
            elif record.step == "summarize" and isinstance(engine := given.get("engine", {}), dict):
                settings = str(engine.get("settings"))
                if str(["checkpoint", "whole"]) in settings:
                    self._amended.update(model.digest for model in record.inputs.get("model", ()))
                is_rounded = engine.get("name", "transformers") == "transformers" and "'logits'" not in settings
                if is_rounded and given.get("dtype") in ("bfloat16", "float16"):
                    self._rounded[str(record.facts.get("score_id"))] = given["dtype"]
        self._chats = {record.output.digest for record in records if record.step == "tokenize_exchanges"}
        self._is_misread: dict[str, bool] = {}  # by the name of a token file
        self._models = defaultdict[str, set[str]](set)

    def see(self, entries: list[Json]) -> None:
        for entry in entries:
            body, digest = entry["body"], entry["digest"]
            if entry["kind"] == "input" and digest in self._token_files:
                misread = any(one and _is_unsure(body["name"], one) for one in self._token_files[digest])
                self._is_misread[body["name"]] = misread or self._is_misread.get(body["name"], False)
            elif entry["kind"] == "model" and (fault := self._of_model(digest, body)):
                self._models[digest].add(fault)

    def rounded_logits(self, entry: Json) -> Iterator[str]:
        body = entry["body"]
        for role, key in (("model", "score_id"), ("reference", "reference_score_id")):
            if entry["kind"] in ("score", "comparison") and (dtype := self._rounded.get(body.get(key))):
                yield (
                    f"{body[role]} was scored by a version of lossbook that could round logits to {dtype}, "
                    "which raises perplexity and KL. Run the command again."
                )

    def warnings(self, entry: Json, record: Record | None) -> list[str]:
        """For an entry of format 1."""
        body, faults = entry["body"], list[str | None]()
        if entry["kind"] in ("score", "comparison"):
            faults.append(self._of_source(body["dataset"], body["options"], body["protocol"] == "responses"))
            for role in ("model", "reference"):
                faults += [f"{fault} {body[role]}" for fault in self._models.get(body.get(f"{role}_digest"), ())]
        elif entry["kind"] == "calibration":
            parts = (part for part in body["parts"] if part["source"])
            faults += [self._of_source(one["source"], one["options"], one["options"].get("chat")) for one in parts]
        elif entry["kind"] == "overlap" and record and not self._chats.isdisjoint(record.taken):
            faults.append("counted the chat template's own text as overlap")
        return [warning_of(fault) for fault in faults if fault]

    def _of_source(self, source: str, options: Json, is_chat: bool) -> str | None:
        if re.search(r"(?i)\.(npy|idx)$", source):
            return f"read the token ids of {source} as text"
        if self._is_misread.get(source):
            return f"could miss a header, a mask or packing in {source}"
        if is_chat and source not in self._is_misread:
            return f"could drop a column or a message of {source}, or score the wrong part of a conversation"
        if options.get("delimiter") is not None or re.search(r"(?i)\.(csv|tsv|tab)(\.(gz|bz2|xz|zst))?$", source):
            return f"could mistake the header or the quotes of {source}"
        return None

    def _of_model(self, digest: str, body: Json) -> str | None:
        quantization = body.get("quantization") or ""
        if digest in self._amended:
            return "left out a tensor or a setting of"
        if quantization.startswith("gguf") and GGUF_WITH_SETTINGS.match(body.get("architecture") or ""):
            return "could leave out a GGUF's settings, such as RoPE scaling, when it loaded"
        if re.match(r"(fp8|mxfp8|mxfp4|metal)\b", quantization):
            return "did not record whether it dequantized"
        return None


def _is_unsure(name: str, parameters: Json) -> bool:
    """A plain .bin was read right, unless its ids were wider, or its vocabulary hid a header."""
    is_wide = parameters.get("token_dtype") == "uint32" or (parameters.get("size") or 0) > LLM_C_HEADER_ID
    return is_wide or not name.lower().endswith(".bin")
