"""What a user's query cannot find. Missing rows look like an answer, so each gap gets a note with its remedy."""

import re
from collections.abc import Iterator

import duckdb

from lossbook.store.folder import Store

UNKNOWN_IDS = """
    SELECT DISTINCT id FROM unnest(?::VARCHAR[]) asked(id) ANTI JOIN internal.entries ON score_id = id ORDER BY id
"""
STREAMS = """
    SELECT body ->> 'model', body ->> 'dataset', score_id, internal.stream_remedy(body ->> 'protocol')
    FROM internal.entries WHERE is_current AND kind = ? AND internal.is_stream(body ->> 'protocol') ORDER BY ALL
"""
TOKEN_FILES = """
    SELECT e.body ->> 'model', e.body ->> 'dataset', e.score_id, list(o.file) FILTER (o.file IS NOT NULL)
    FROM internal.entries e LEFT JOIN internal.entries same
        ON same.score_id = e.score_id AND same.reference_score_id IS NOT DISTINCT FROM e.reference_score_id
    LEFT JOIN (FROM internal.objects WHERE kind = $view) o ON o.record_id = same.record_id
    WHERE e.is_current AND e.kind = $kind GROUP BY 1, 2, 3 ORDER BY contains($query, e.score_id) DESC, 1, 2
"""


def gaps(store: Store, connection: duckdb.DuckDBPyConnection, query: str) -> Iterator[str]:
    words = set(re.findall(r"\w+", query.lower()))
    if ids := re.findall(r"(?i)score_id\s*=\s*'(\w+)'", query):
        for (unknown,) in connection.execute(UNKNOWN_IDS, [ids]).fetchall():
            yield f"{unknown!r} is no score's whole id. List them: SELECT score_id, model, dataset FROM perplexity"
    for macro, kind in (("perplexity_by", "score"), ("comparisons_by", "comparison")):
        if macro in words and "problem" not in words and (rows := connection.execute(STREAMS, [kind]).fetchall()):
            yield f"{macro} has no figures for {_named(rows)}. {rows[0][3]}"
    for view, kind in (("token_nll", "score"), ("token_kl", "comparison")):
        if view in words:
            rows = connection.execute(TOKEN_FILES, {"view": view, "kind": kind, "query": query}).fetchall()
            if gone := [row for row in rows if all(store.mark(file, "collected").exists() for file in row[3] or ())]:
                yield (
                    f"{view} has no rows for {_named(gone)}, as no per-token values were kept. "
                    "Score again without --sums-only; or after `gc --per-token`, with --force."
                )


def _named(rows: list[tuple[str, ...]]) -> str:
    (model, dataset, score_id, *_), *more = rows
    return repr(f"{model} on {dataset} ({score_id})") + (f" and {len(more):,} more" if more else "")
