"""Stores written by hand, for results that real models would take too long to give."""

import itertools
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lossbook.store.artifacts import Artifact, Stored
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.records import Record, write_record
from lossbook.store.runs import Entry, RunFile, new_run_id, write_run
from lossbook.tasks.scoring.divergence import PERCENTILES
from lossbook.tasks.scoring.sums import SUMS, TOKEN_TABLES

WINDOW = 100
START = datetime(2026, 1, 1, tzinfo=UTC)


class Book:
    """Each call records one run, an hour after the last."""

    def __init__(self, folder):
        self.store = Store(folder / "store").create()
        self.files = {}  # each score's per-token file
        self.sums = {}  # and, for one with `metas`, its file of documents
        self._hours = itertools.count()

    def score(self, model, nll, *, size=10**8, vocabulary="bpe", length=WINDOW, text="v1", per_token=False, **body):
        """`nll` has a value for each token, in windows of WINDOW. With `metas`, these are documents."""
        nll, metas = np.asarray(nll, float), body.pop("metas", None)
        weights = digest_of([model, float(nll.sum())])
        names = {"model": model, "dataset": "wiki", "protocol": "blocks", "length": length, "options": {}}
        names |= {"dtype": "float32"} | ({"protocol": "documents"} if metas else {}) | body
        setting = digest_of([vocabulary, length, text, len(nll)])[:12]
        score_id = digest_of([weights, setting, names["dtype"], names.get("engine"), names["options"]])[:12]
        body = names | {"score_id": score_id, "setting": setting, "model_digest": weights}
        body["dataset_digest"] = digest_of([text, metas]) if metas else text
        facts = _sums(nll) | {"nll_sum": nll.sum(), "nll_squares": np.square(nll).sum(), "bytes": 4 * len(nll)}
        pieces = [self._token_file(score_id, nll)] if per_token else []
        about = {"name": model, "size": size, "parameters": 8 * 10**9}
        described = Entry(kind="model", slot=weights, digest=weights, body=about)
        output = metas and self._sums_file(score_id, nll, metas)
        self._run("score", names, body, facts, pieces, vocabulary, described, output=output)
        return body

    def compare(self, reference, reference_nll, model, nll, kl, **options):
        nll, kl = np.asarray(nll, float), np.asarray(kl, float)
        theirs, ours = self.score(reference, reference_nll), self.score(model, nll, **options)
        percentiles = {f"{at:g}": np.percentile(kl, at) for at in PERCENTILES}
        facts = _sums(nll - reference_nll) | {"nll_sum": nll.sum(), "reference_nll_sum": np.sum(reference_nll)}
        facts |= {"kl_sum": kl.sum(), "kl_percentiles": percentiles, "same_top": int((kl < 0.1).sum())}
        facts |= {f"kl_{name}": _sums(kl)[f"unit_{name}"] for name in ("nv", "vv")}
        body = ours | {"reference": reference, "reference_score_id": theirs["score_id"]}
        self._run("comparison", [model, reference, ours["setting"], options], body, facts, [], "bpe")
        return body

    def sweep(self, base, scheme, recipes, **more):
        """`recipes` has each one's verdict, and the KL of each of its seeds."""
        figures, entries = [], []
        for index, (recipe, (verdict, kls)) in enumerate(recipes.items()):
            mean, margin = np.mean(kls), np.ptp(kls) + np.mean(kls) / 30
            figures.append({"kl_mean": mean, "kl_low": mean - margin, "kl_high": mean + margin, "verdict": verdict})
            builds = [
                {"seed": None if recipe == "none" else seed, "model": f"{base} {scheme} {recipe} seed {seed}"}
                | {"score_id": digest_of(kl)[:12], "kl": kl, "nll": 2, "size": 4 * 10**9}
                for seed, kl in enumerate(kls)
            ]
            body = {"base": base, "tool": "llama.cpp", "scheme": scheme, "recipe": recipe, "dataset": "wiki"}
            body |= {"protocol": "blocks", "length": WINDOW, "options": {}, "quantizer_options": {}, "setting": "5e7"}
            body |= {"index": index, "builds": builds, "rivals": [one for one in recipes if one != recipe]} | more
            entries.append(Entry(kind="sweep", slot=digest_of([base, scheme, recipe]), digest=recipe, body=body))
        record_id = self._record("ranking", digest_of(figures), {"recipes": figures}, [], "bpe")
        self._save([replace(entry, record_id=record_id) for entry in entries])

    def fail(self, model, cause):
        body = {"model": model, "cause": cause}
        entry = Entry(kind="failure", slot=digest_of(body), digest="", body=body)
        self._save([entry], status="failed", errors=[cause])

    def _sums_file(self, score_id, nll, metas):
        count = len(metas)
        columns = [range(count), [WINDOW] * count, nll.reshape(count, WINDOW).sum(axis=1), [4 * WINDOW] * count]
        with self.store.temporary(".parquet") as path:
            pq.write_table(pa.table([*map(list, columns), list(map(json.dumps, metas))], schema=SUMS), path)
            stored = self.store.put(path, "score")
        self.sums[score_id] = self.store.root / stored.file
        return stored

    def _token_file(self, score_id, nll):
        position = np.arange(len(nll))
        columns = {"position": position, "window_index": position // WINDOW, "nll": nll.astype(np.float32)}
        columns["token"] = pa.array([" easy", " hard"]).take((nll > 5).astype(int))
        schema = TOKEN_TABLES["token_nll"]
        table = pa.table({field.name: columns.get(field.name, pa.nulls(len(nll))) for field in schema}, schema)
        with self.store.temporary(".parquet") as path:
            pq.write_table(table, path)
            stored = self.store.put(path, "token_nll")
        self.files[score_id] = self.store.root / stored.file
        return stored

    def _run(self, kind, names, body, facts, pieces, vocabulary, *entries, output=None):
        key = digest_of(body)
        record_id = self._record(kind, key, facts, pieces, vocabulary, output)
        self._save(
            [*entries, Entry(kind=kind, slot=digest_of([kind, names]), digest=key, record_id=record_id, body=body)]
        )

    def _record(self, kind, key, facts, pieces, vocabulary, output=None):
        output = output or Stored(kind=kind, digest=key, file=f"objects/{kind}/00/{key}.parquet", size=0)
        record = Record(
            key=key,
            step=kind,
            version=1,
            inputs={"vocabulary": [Artifact(kind="vocabulary", digest=vocabulary)]},
            parameters={},
            libraries={},
            output=output,
            pieces=pieces,
            facts=facts,
            details={},
            run_id="",
            created_at=START.isoformat(),
            seconds=1,
        )
        return write_record(self.store, key, record).id

    def _save(self, entries, **about):
        time = (START + timedelta(hours=next(self._hours))).isoformat()
        about = {"command": "eval", "status": "done", "host": "here", "version": "0"} | about
        write_run(self.store, RunFile(id=new_run_id(), started_at=time, finished_at=time, entries=entries, **about))


def losses(mean, windows=8, spread=0.1):
    """Losses with this mean, whose windows differ."""
    return mean + np.repeat(np.linspace(-spread, spread, windows) if windows > 1 else [0], WINDOW)


def _sums(values):
    starts = np.arange(0, len(values), WINDOW)
    n, v = np.diff([*starts, len(values)]), np.add.reduceat(values, starts)
    return {"tokens": len(values), "units": len(n), "unit_nn": int(n @ n), "unit_nv": n @ v, "unit_vv": v @ v}


def crowded(folder):
    """Sixty checkpoints, long names, lone windows, and perplexities that are huge or overflow."""
    book, rng = Book(folder), np.random.default_rng(0)
    for step in range(60):
        size = 10**8 + step % 7 * 4 * 10**7
        book.score(f"run-7/checkpoint-{step * 500}", losses(2.5 + 2 / (1 + step / 4)), size=size)
    for step in range(8):
        book.score("latest", losses(3 + 1 / (1 + step)), dataset="nightly", text="old" if step < 5 else "new")
    book.score("long" * 150, losses(3), dataset="folder/" * 60, text="long")
    book.score("alone", losses(3, windows=1), dataset="one window", text="short")
    for name, mean in (("sound", 3), ("broken", 40), ("overflowing", 800)):
        book.score(name, losses(mean, windows=2, spread=2), dataset="wild", text="wild", size=int(10**7 * mean))
    for name, change, scale in (("same", 0, 0), ("q8", 1e-4, 1e-7), ("q4", 0.05, 0.03), ("ruined", 800, 300)):
        nll = losses(2.4 + change, spread=0.1 + min(change, 1) / 3)
        book.compare("base", losses(2.4), name, nll, scale * rng.lognormal(size=len(nll)), size=5 * 10**7)
    return book


LONG = "research-team/Meta-Llama-3.1-8B-Instruct-continued-pretraining-legal-and-medical-2026-11"
BITS = {
    "IQ1_M": 2.2,
    "IQ2_XS": 2.6,
    "IQ2_M": 2.9,
    "Q2_K": 3.2,
    "IQ3_XS": 3.5,
    "Q3_K_S": 3.65,
    "IQ3_M": 3.8,
    "Q3_K_M": 4,
}
BITS |= {"Q3_K_L": 4.3, "IQ4_XS": 4.45, "Q4_0": 4.65, "Q4_K_S": 4.7, "Q4_K_M": 4.9, "Q4_1": 5.1, "Q5_K_S": 5.55}
BITS |= {"Q5_0": 5.6, "Q5_K_M": 5.7, "Q5_1": 6, "Q6_K": 6.6, "Q8_0": 8.5}
MARKUP = "<img src=x onerror=window.ran=1>"


def busy(folder):
    """A hundred checkpoints of three experiments, thirty quantizations under two engines, a sweep, and troubles."""
    book, rng = Book(folder), np.random.default_rng(0)
    domains = ["web", "code", "web", "law " * 30, MARKUP, None, "web", *(f"forum {n}" for n in range(9))]
    metas = [{"id": n, "domain": domains[n % 16], "meta": {"lang": ["en", "de"][n % 3 == 0]}} for n in range(64)]
    level, is_code = rng.normal(0, 0.1, 64), np.arange(64) % 16 == 1
    for experiment, count, floor in ((LONG, 50, 2.3), ("lr-3e-4", 35, 2.4), ("baseline", 15, 2.7)):
        for index in range(count):
            name, mean = f"{experiment}/checkpoint-{500 * index}", floor + (1.5 / (1 + index / 4) if index else 8)
            nll = np.repeat(mean + level + is_code * index / 40 + rng.normal(0, 0.04, 64), WINDOW)
            warnings = [f"{name}: its tokenizer adds no BOS token."] if experiment == LONG else []
            book.score(name, nll, metas=metas, dataset="data/valid.jsonl", text="valid", warnings=warnings)
    book.fail("lr-3e-4/checkpoint-17500", "lr-3e-4/checkpoint-17500 gives a loss that is NaN. Check its weights.")
    for index, (scheme, bits) in enumerate([*BITS.items(), *list(BITS.items())[::2]]):
        scale = 25 * 3.6**-bits * rng.lognormal(0, 0.25) * (1.3 if index < 20 else 1)
        kl = scale * rng.lognormal(size=8 * WINDOW)
        how = {"size": int(bits * 10**9), "engine": "llama.cpp" if index < 20 else "transformers"}
        book.compare(f"{LONG}-F16.gguf", losses(2), f"{LONG}-{scheme}.gguf", losses(2) + kl, kl, **how)
    book._save([], status="failed", errors=[f"Source {n} is empty.\nGive another." for n in range(9)])
    book.fail(f"{LONG}-IQ2_M.gguf", "The file is cut short. Download it again.")
    recipes = {"recipes/general.toml": ("best", [0.101, 0.103, 0.1]), MARKUP: ("worse", [0.12, 0.126, 0.118])}
    book.sweep(LONG, "Q3_K_M", recipes | {"none": ("worse", [0.15])}, engine="llama.cpp")
    recipes = {"exl2": [0.0301, 0.0312], LONG: list(rng.normal(0.0305, 0.0004, 8))}
    recipes = {name: ("no clear difference", kls) for name, kls in recipes.items()}
    book.sweep(LONG, "Q4_K_M", recipes, engine="llama.cpp", warnings=["1 of the 3 seeds failed, and is left out."])
    book.sweep(LONG, "Q8_0", {"none": ("no clear difference", [0.0004])}, engine="llama.cpp")
    return book
