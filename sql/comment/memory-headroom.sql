-- How much memory was left free on each model of GPU, over the runs that ended after @since.
-- Each GPU of each run counts once, at the safe end of its peak: the most that its processes can have held
-- together. A peak that is unknown, as a shard job's is, or only a lower bound, counts as unknown.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH RECURSIVE runs AS (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0
), walk (gpus, place) AS (
    -- MariaDB 10.5 has no JSON_TABLE, so each run's GPUs are walked by position.
    SELECT JSON_EXTRACT(ours, '$.nodes[*].gpus[*]'), 0
    FROM runs
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
    UNION ALL
    SELECT gpus, place + 1 FROM walk WHERE place + 1 < JSON_LENGTH(gpus)
), each_gpu AS (
    SELECT JSON_EXTRACT(gpus, CONCAT('$[', place, ']')) AS gpu FROM walk WHERE gpus IS NOT NULL
), peaks AS (
    -- A GPU's object leaves out what is unknown, and the upper peak where it equals the other.
    SELECT JSON_UNQUOTE(JSON_EXTRACT(gpu, '$.name')) AS model,
        CAST(JSON_EXTRACT(gpu, '$.memory_total_mib') AS SIGNED) AS memory_total_mib,
        IF(JSON_CONTAINS(gpu, '"truncated"', '$.notes'), NULL, COALESCE(
            CAST(JSON_EXTRACT(gpu, '$.peak_memory_upper_mib') AS SIGNED),
            CAST(JSON_EXTRACT(gpu, '$.peak_memory_mib') AS SIGNED)
        )) AS peak_mib
    FROM each_gpu
)
SELECT model, memory_total_mib, COUNT(*) AS gpus, COUNT(*) - COUNT(peak_mib) AS unknown_gpus,
    MIN(memory_total_mib - peak_mib) AS least_free_mib,
    ROUND(AVG(memory_total_mib - peak_mib)) AS mean_free_mib,
    SUM(2 * peak_mib <= memory_total_mib) AS would_fit_in_half
FROM peaks
GROUP BY model, memory_total_mib
ORDER BY model, memory_total_mib;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version,
-- or one that has shed its GPUs.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1'
    OR JSON_UNQUOTE(JSON_EXTRACT(ours, '$.detail')) IN ('nodes', 'totals');
