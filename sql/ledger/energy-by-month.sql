-- The GPUs' energy by the month in which a run ended, in the session's time zone.
-- kwh covers only the GPU-hours that were metered, so it is a lower bound where unmetered_gpu_hours is
-- not 0. Shard jobs have no energy. @since is by default the start of last year.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP(MAKEDATE(YEAR(NOW()) - 1, 1))) AS UNSIGNED);

WITH runs AS (
    SELECT DATE_FORMAT(FROM_UNIXTIME(time_end), '%Y-%m') AS `month`, gpu_ms, energy_joules,
        (SELECT COALESCE(SUM(d.gpu_ms), 0) FROM gpu_device AS d
            WHERE d.run_id = r.run_id AND d.energy_joules IS NOT NULL) AS metered_ms
    FROM gpu_run AS r
    WHERE cluster = 'mycluster' AND time_end > @since
)
SELECT `month`, COUNT(*) AS runs,
    ROUND(SUM(energy_joules) / 3600000, 3) AS kwh,
    COUNT(*) - COUNT(energy_joules) AS runs_without_energy,
    ROUND(SUM(gpu_ms - metered_ms) / 3600000, 2) AS unmetered_gpu_hours
FROM runs
GROUP BY `month`
ORDER BY `month`;
