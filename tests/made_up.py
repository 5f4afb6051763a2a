"""Results from given per-token values, for stores that models would take too long to fill."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.records import Record, write_record
from lossbook.store.runs import Entry, RunFile, new_run_id, write_run
from lossbook.tasks.formats.tables import table_writer
from lossbook.tasks.scoring.divergence import put_differences, put_kl_sums
from lossbook.tasks.scoring.sums import SUMS, TOKEN_TABLES

ROWS_AT_ONCE = 100_000


class Corpus:
    """Documents with these numbers of tokens, and these other columns."""

    def __init__(self, folder, tokens, metas=None, name="corpus"):
        self.store, self.tokens, self.name = Store(folder).create(), np.asarray(tokens), name
        self.metas = [json.dumps(meta) for meta in metas] if metas else ["{}"] * len(tokens)
        self.document = np.repeat(np.arange(len(tokens)), tokens)  # of each token
        self._scores, self._entries = {}, []

    def score(self, model, nll, per_token=False):
        n, v = self.tokens, np.bincount(self.document, nll, len(self.tokens))
        sums = self._table("score", SUMS, document=np.arange(len(n)), tokens=n, nll_sum=v, bytes=4 * n, meta=self.metas)
        body = {"model": model, "dataset": self.name, "protocol": "documents", "length": 2048, "options": {}}
        body |= {"dtype": "float32", "model_digest": digest_of(model), "dataset_digest": digest_of(self.name)}
        body |= {"score_id": digest_of(body)[:12], "setting": digest_of(n[n > 0].tolist())[:12], "origins": {}}
        facts = {"tokens": len(nll), "units": int((n > 0).sum()), "nll_sum": v.sum(), "bytes": 4 * len(nll)}
        facts |= {"unit_nn": int(n @ n), "unit_nv": n @ v, "unit_vv": v @ v, "score_id": body["score_id"]}
        self._add("summarize", sums, [self._tokens("token_nll", nll=nll)] if per_token else [], facts, body)
        self._scores[model] = sums, body
        return body["score_id"]

    def compare(self, reference, model, kl):
        """The top tokens agree where KL is below 0.1."""
        (ours, body), (theirs, other) = self._scores[model], self._scores[reference]
        token_kl = self._tokens("token_kl", kl=kl, same_top=kl < 0.1, delta_p=-kl / 2)
        (differences, facts), (sums, more) = (
            put_differences(self.store, ours, theirs),
            put_kl_sums(self.store, token_kl),
        )
        facts |= more
        body = body | {"reference": reference, "reference_score_id": other["score_id"]}
        self._add("summarize_comparison", differences, [token_kl, sums], facts, body)

    def save(self):
        about = {"command": "eval", "status": "done", "host": "here", "version": "0", "entries": self._entries}
        write_run(self.store, RunFile(id=new_run_id(), started_at=journal.now(), finished_at=journal.now(), **about))
        return self.store

    def _tokens(self, kind, **values):
        position = np.arange(len(self.document)) - (np.cumsum(self.tokens) - self.tokens)[self.document] + 1
        words = pa.array([" the", " cat", " sat"]).take(position % 3)
        place = {"document": self.document, "position": position, "window_index": self.document, "token": words}
        return self._table(kind, TOKEN_TABLES[kind], **place, **values)

    def _table(self, kind, schema, **columns):
        rows = len(columns["document"])
        table = pa.table({name: columns.get(name, pa.nulls(rows)) for name in schema.names}).cast(schema)
        with table_writer(self.store, kind, schema) as writer:
            for batch in table.to_batches(ROWS_AT_ONCE):
                writer.extend(dict(zip(schema.names, batch.columns, strict=True)))
            return writer.finish()

    def _add(self, step, output, pieces, facts, body):
        key, nothing = digest_of(body), {name: {} for name in ("inputs", "parameters", "libraries", "details")}
        made = {"output": replace(output, digest=key), "pieces": pieces, "facts": facts}
        record = Record(
            key=key, step=step, version=1, run_id="", created_at=journal.now(), seconds=0, **nothing, **made
        )
        record_id = write_record(self.store, key, record).id
        self._entries.append(Entry(kind=output.kind, slot=key, digest=key, record_id=record_id, body=body))


def skewed(rng, tokens, mean, spread=0.5):
    """Values with this expectation: log-normal from one document to the next, and exponential within each."""
    level = mean * rng.lognormal(-(spread**2) / 2, spread, len(tokens))
    return (np.repeat(level, tokens) * rng.exponential(size=sum(tokens))).astype(np.float32)
