-- Sums for each unit, which is a document or in a stream a window. The macros take a list of score ids, so that they
-- open only those files.
CREATE MACRO internal.unit_nll(score_ids) AS TABLE
SELECT f.score_id, u.file_row_number AS unit, u.tokens, u.nll_sum
FROM $objects(score) u JOIN (
    SELECT score_id, file FROM internal.score_files WHERE kind = 'score' AND score_id IN (SELECT unnest(score_ids))
) f ON u.filename = $store || f.file;

CREATE TABLE shapes.kl_sums (
    unit BIGINT, tokens BIGINT, same_top BIGINT, kl_sum DOUBLE, kl_max DOUBLE, delta_p_sum DOUBLE, delta_p_squares DOUBLE
);

-- An older comparison has only its table of tokens.
CREATE MACRO internal.unit_kl(score_ids) AS TABLE
WITH files AS (
    SELECT e.score_id, e.reference_score_id, min(o.kind) AS kind, arg_max(o.file, (o.kind = 'kl_sums', e.run_at)) AS file
    FROM internal.entries e JOIN internal.objects o USING (record_id)
    WHERE e.kind = 'comparison' AND o.kind IN ('kl_sums', 'token_kl') AND record_id NOT IN (FROM internal.doubted)
        AND e.score_id IN (SELECT unnest(score_ids))
    GROUP BY ALL
)
SELECT f.score_id, f.reference_score_id, u.* EXCLUDE (filename, file_row_number)
FROM $objects(kl_sums) u JOIN (FROM files WHERE kind = 'kl_sums') f ON u.filename = $store || f.file
UNION ALL
SELECT f.score_id, f.reference_score_id, coalesce(t.document, t.window_index), count(*), sum(t.same_top::INT)::BIGINT,
    sum(t.kl::DOUBLE), max(t.kl)::DOUBLE, sum(t.delta_p::DOUBLE), sum(t.delta_p::DOUBLE * t.delta_p)
FROM $objects(token_kl) t JOIN (FROM files WHERE kind = 'token_kl') f ON t.filename = $store || f.file
GROUP BY ALL;

CREATE MACRO internal.kl_remedy() AS
    'Its KL needs per-token values that are gone from the store. Run `lossbook compare` again with --force, or `lossbook pull`.';

-- An aggregate over units, each with n tokens whose values sum to v: the mean for a token, and its margin.
CREATE MACRO internal.mean(n, v) AS {
    'mean': sum(v) / nullif(sum(n), 0),
    'margin': internal.half_width(
        count(nullif(n, 0)), sum(n), sum(n::DOUBLE * n), sum(v::DOUBLE * n), sum(v::DOUBLE * v), sum(v) / nullif(sum(n), 0)
    )
};
