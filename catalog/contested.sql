-- The occurrences (see places.py) of each name that has had several origins and several contents.
CREATE TEMP TABLE occurrences AS
SELECT namespace, occurrence, name, m.digest, m.origin, merged_from, arg_max(host, run_at) AS host,
    coalesce(arg_max(root, run_at), '') AS root, epoch(min(first_at)) AS first, epoch(max(run_at)) AS last
FROM internal.mentions m JOIN internal.entries USING (entry_id)
WHERE namespace IS NOT NULL
GROUP BY ALL;

FROM occurrences
WINDOW named AS (PARTITION BY namespace, name)
QUALIFY min(digest) OVER named <> max(digest) OVER named
    AND count(DISTINCT (origin, merged_from)) OVER named > 1
ORDER BY namespace, name;
