-- Idle GPU-hours by user, by account and by partition, over the runs that ended after @since.
-- Idle is measured less busy: time that nobody measured is shown apart, and is neither. A shard job
-- counts as its fraction of a GPU. truncated_runs counts those that lost some records.
-- A job that never reported has no comment, and is not seen here.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH runs AS (
    SELECT COALESCE(NULLIF(a.`user`, ''), CONCAT(j.id_user)) AS `user`, j.account, j.`partition`,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table` AS j
    LEFT JOIN `mycluster_assoc_table` AS a ON a.id_assoc = j.id_assoc
    WHERE j.time_end > @since AND j.deleted = 0
), figures AS (
    -- NULLIF keeps JSON's null, which is unknown, from being cast to 0.
    SELECT kind,
        CASE kind WHEN 'user' THEN `user` WHEN 'account' THEN account ELSE `partition` END AS name,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS allocated,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.measured_gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS measured,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.busy_seconds')), 'null') AS DECIMAL(20, 3)) AS busy,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.peak_memory_mib')), 'null') AS UNSIGNED) AS peak_mib,
        JSON_CONTAINS(ours, '"truncated"', '$.notes') AS truncated, ours
    FROM runs
    CROSS JOIN (SELECT 'user' AS kind UNION ALL SELECT 'account' UNION ALL SELECT 'partition') AS kinds
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
), judged AS (
    -- Release 0.1 stored idle time without evidence, and no busy_upper_seconds. Where its notes show that,
    -- or where a comment is damaged, the run counts as unmeasured.
    SELECT kind, name, allocated, measured, busy, truncated,
        busy > measured OR measured > allocated OR JSON_EXTRACT(ours, '$.busy_upper_seconds') IS NULL AND (
            JSON_CONTAINS(ours, '"truncated"', '$.notes') AND busy < 0.96 * measured
            OR JSON_CONTAINS(ours, '"no_prolog"', '$.notes') AND busy = 0 AND peak_mib = 0
        ) AS unproven
    FROM figures
)
SELECT kind, name, COUNT(*) AS runs,
    ROUND(SUM(allocated) / 3600, 2) AS gpu_hours,
    ROUND(SUM(allocated - IF(unproven, 0, measured)) / 3600, 2) AS unmeasured_gpu_hours,
    ROUND(SUM(IF(unproven, NULL, measured - busy)) / 3600, 2) AS idle_gpu_hours,
    ROUND(100 * SUM(IF(unproven, NULL, busy)) / NULLIF(SUM(IF(unproven, 0, measured)), 0), 1) AS utilization,
    SUM(truncated) AS truncated_runs
FROM judged
GROUP BY kind, name
ORDER BY kind DESC, idle_gpu_hours DESC, name;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1';
