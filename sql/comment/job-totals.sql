-- One job's totals, with a row for each time that it ran. NULL is unknown, and the notes say why.
-- @job is the raw id, which sacct calls JobIDRaw.
SET @job = CAST(COALESCE(@job, 1234) AS UNSIGNED);

WITH runs AS (
    SELECT id_job, time_start,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0
), figures AS (
    -- NULLIF keeps JSON's null, which is unknown, from being cast to 0.
    SELECT id_job, time_start, ours,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS allocated,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.measured_gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS measured,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.busy_seconds')), 'null') AS DECIMAL(20, 3)) AS busy,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.peak_memory_mib')), 'null') AS UNSIGNED) AS peak_mib
    FROM runs
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
), judged AS (
    -- Release 0.1 stored idle time without evidence, and no busy_upper_seconds. Where its notes show that,
    -- or where a comment is damaged, the run counts as unmeasured.
    SELECT figures.*,
        busy > measured OR measured > allocated OR JSON_EXTRACT(ours, '$.busy_upper_seconds') IS NULL AND (
            JSON_CONTAINS(ours, '"truncated"', '$.notes') AND busy < 0.96 * measured
            OR JSON_CONTAINS(ours, '"no_prolog"', '$.notes') AND busy = 0 AND peak_mib = 0
        ) AS unproven
    FROM figures
)
SELECT id_job, FROM_UNIXTIME(time_start) AS started,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_count')), 'null') AS DECIMAL(20, 3)) AS gpu_count,
    allocated AS gpu_seconds,
    IF(unproven, 0, measured) AS measured_gpu_seconds,
    IF(unproven, NULL, busy) AS busy_seconds,
    IF(unproven, NULL, CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.utilization')), 'null') AS DECIMAL(5, 2))) AS utilization,
    peak_mib AS peak_memory_mib,
    CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.energy_joules')), 'null') AS UNSIGNED) AS energy_joules,
    JSON_UNQUOTE(JSON_EXTRACT(ours, '$.notes')) AS notes
FROM judged
ORDER BY time_start;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1';
