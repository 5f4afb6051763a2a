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

CREATE MACRO internal.unit_kl(score_ids) AS TABLE
SELECT f.score_id, f.reference_score_id, u.* EXCLUDE (filename, file_row_number)
FROM $objects(kl_sums) u JOIN (
    SELECT e.score_id, e.reference_score_id, arg_max(o.file, e.run_at) AS file
    FROM internal.entries e JOIN internal.objects o USING (record_id)
    WHERE e.kind = 'comparison' AND o.kind = 'kl_sums' AND e.score_id IN (SELECT unnest(score_ids))
    GROUP BY ALL
) f ON u.filename = $store || f.file;

CREATE MACRO internal.kl_remedy() AS
    'Its KL needs per-token values that are gone from the store. Run `lossbook compare` again with --force, or `lossbook pull`.';

-- An aggregate over units, each with n tokens whose values sum to v: the mean for a token, and its margin.
CREATE MACRO internal.mean(n, v) AS {
    'mean': sum(v) / nullif(sum(n), 0),
    'margin': internal.half_width(
        count(nullif(n, 0)), sum(n), sum(n::DOUBLE * n), sum(v::DOUBLE * n), sum(v::DOUBLE * v), sum(v) / nullif(sum(n), 0)
    )
};
