-- Idle GPU-hours by user, by account and by partition, over the runs that ended after @since.
-- Idle is measured less busy: time that nobody measured is shown apart, and is neither. A shard job
-- counts as its fraction of a GPU. truncated_runs counts those that lost some records.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

SELECT kind,
    CASE kind WHEN 'user' THEN `user` WHEN 'account' THEN account ELSE `partition` END AS name,
    COUNT(*) AS runs,
    ROUND(SUM(gpu_seconds) / 3600, 2) AS gpu_hours,
    ROUND(SUM(gpu_seconds - measured_gpu_seconds) / 3600, 2) AS unmeasured_gpu_hours,
    ROUND(SUM(measured_gpu_seconds - busy_seconds) / 3600, 2) AS idle_gpu_hours,
    ROUND(100 * SUM(busy_seconds) / NULLIF(SUM(measured_gpu_seconds), 0), 1) AS utilization,
    SUM(FIND_IN_SET('truncated', notes) > 0) AS truncated_runs
FROM gpu_job_usage
CROSS JOIN (SELECT 'user' AS kind UNION ALL SELECT 'account' UNION ALL SELECT 'partition') AS kinds
WHERE cluster = 'mycluster' AND time_end > @since
GROUP BY kind, name
ORDER BY kind DESC, idle_gpu_hours DESC, name;
