-- One job's totals, with a row for each time that it ran. NULL is unknown, and the notes say why.
-- @job is the raw id, which sacct calls JobIDRaw.
SET @job = CAST(COALESCE(@job, 1234) AS UNSIGNED);

-- NULLIF keeps JSON's null, which is unknown, from being cast to 0.
SELECT id_job, FROM_UNIXTIME(time_start) AS started,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_count')), 'null') AS DECIMAL(20, 3)) AS gpu_count,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS gpu_seconds,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.measured_gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS measured_gpu_seconds,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.busy_seconds')), 'null') AS DECIMAL(20, 3)) AS busy_seconds,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.utilization')), 'null') AS DECIMAL(5, 2)) AS utilization,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.peak_memory_mib')), 'null') AS UNSIGNED) AS peak_memory_mib,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.energy_joules')), 'null') AS UNSIGNED) AS energy_joules,
    JSON_UNQUOTE(JSON_EXTRACT(ours, '$.notes')) AS notes
FROM (
    SELECT id_job, time_start,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0
) AS runs
WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
ORDER BY time_start;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1';
