-- The entries that a report is about: all, unless its connection has chosen some. See report/selection.py.
CREATE VIEW internal.shown AS
SELECT entry_id FROM internal.entries WHERE getvariable('shown') IS NULL
UNION ALL SELECT unnest(getvariable('shown')::BIGINT[]);
