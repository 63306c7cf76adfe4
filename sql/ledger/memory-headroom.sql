-- How much memory was left free on each model of GPU, over the runs that ended after @since.
-- Each GPU of each run counts once, at the safe end of its peak: the most that its processes can have held
-- together. A peak that is unknown, as a shard job's is, or only a lower bound, counts as unknown.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH peaks AS (
    SELECT d.name AS model, d.memory_total_mib,
        IF(FIND_IN_SET('truncated', d.notes), NULL, d.peak_memory_upper_mib) AS peak_mib
    FROM gpu_run AS r
    JOIN gpu_device AS d ON d.run_id = r.run_id
    WHERE r.cluster = 'mycluster' AND r.time_end > @since
)
SELECT model, memory_total_mib, COUNT(*) AS gpus, COUNT(*) - COUNT(peak_mib) AS unknown_gpus,
    MIN(memory_total_mib - peak_mib) AS least_free_mib,
    ROUND(AVG(memory_total_mib - peak_mib)) AS mean_free_mib,
    SUM(2 * peak_mib <= memory_total_mib) AS would_fit_in_half
FROM peaks
GROUP BY model, memory_total_mib
ORDER BY model, memory_total_mib;
