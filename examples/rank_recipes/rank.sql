SELECT s.recipe, c.model, round(c.kl_mean, 4) AS kl_mean, round(c.same_top, 3) AS same_top,
    round(c.ratio, 3) AS ratio, round(c.ratio_low, 3) AS ratio_low, round(c.ratio_high, 3) AS ratio_high
FROM comparisons c
JOIN models m USING (model_digest)
JOIN calibrations s ON m.calibration_digest = s.digest
ORDER BY c.setting, c.kl_mean
