-- Idle GPU-hours by user, by account and by partition, over the runs that ended after @since.
-- Idle is measured less busy: time that nobody measured is shown apart, and is neither. A shard job
-- counts as its fraction of a GPU. Where truncated_runs is not 0, some use went unseen, so idle_gpu_hours
-- is an upper bound and utilization a lower one.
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
        JSON_CONTAINS(ours, '"truncated"', '$.notes') AS truncated
    FROM runs
    CROSS JOIN (SELECT 'user' AS kind UNION ALL SELECT 'account' UNION ALL SELECT 'partition') AS kinds
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
)
SELECT kind, name, COUNT(*) AS runs,
    ROUND(SUM(allocated) / 3600, 2) AS gpu_hours,
    ROUND(SUM(allocated - measured) / 3600, 2) AS unmeasured_gpu_hours,
    ROUND(SUM(measured - busy) / 3600, 2) AS idle_gpu_hours,
    ROUND(100 * SUM(busy) / NULLIF(SUM(measured), 0), 1) AS utilization,
    SUM(truncated) AS truncated_runs
FROM figures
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
