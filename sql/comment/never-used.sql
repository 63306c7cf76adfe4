-- Runs that ended after @since and never started a process on any of their GPUs, largest first.
-- Only a run that was measured whole can be shown to be one.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH runs AS (
    SELECT j.id_job, COALESCE(NULLIF(a.`user`, ''), CONCAT(j.id_user)) AS `user`, j.account, j.time_end,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table` AS j
    LEFT JOIN `mycluster_assoc_table` AS a ON a.id_assoc = j.id_assoc
    WHERE j.time_end > @since AND j.deleted = 0
), figures AS (
    -- NULLIF keeps JSON's null, which is unknown, from being cast to 0.
    SELECT id_job, `user`, account, time_end,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS allocated,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.measured_gpu_seconds')), 'null') AS DECIMAL(20, 3)) AS measured,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.busy_seconds')), 'null') AS DECIMAL(20, 3)) AS busy,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.peak_memory_mib')), 'null') AS UNSIGNED) AS peak_mib,
        JSON_UNQUOTE(JSON_EXTRACT(ours, '$.notes')) AS notes,
        JSON_EXTRACT(ours, '$.busy_upper_seconds') AS busy_upper,
        JSON_UNQUOTE(JSON_EXTRACT(ours, '$.nodes[*].gpus[*].process_count')) AS process_counts
    FROM runs
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
)
SELECT id_job, `user`, account, FROM_UNIXTIME(time_end) AS ended, ROUND(allocated / 3600, 2) AS gpu_hours
FROM figures
WHERE measured = allocated AND busy = 0 AND peak_mib = 0
    AND notes NOT REGEXP 'truncated|missing_'
    AND (busy_upper IS NOT NULL OR notes NOT REGEXP 'no_prolog') -- release 0.1 asked for no evidence
    AND COALESCE(process_counts, '') NOT REGEXP '[1-9]'
ORDER BY allocated DESC, id_job;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1';
