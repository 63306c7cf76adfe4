-- What each of one job's GPUs did. NULL is unknown, and the notes say why.
-- @job is the raw id, which sacct calls JobIDRaw.
SET @job = CAST(COALESCE(@job, 1234) AS UNSIGNED);

-- MariaDB 10.5 has no JSON_TABLE, so the arrays are walked by position.
WITH RECURSIVE runs AS (
    SELECT time_start, JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0
), places (place) AS (
    SELECT 0 UNION ALL SELECT place + 1 FROM places WHERE place < 499
), nodes AS (
    SELECT time_start, JSON_UNQUOTE(JSON_EXTRACT(ours, '$.peak_memory_mib')) AS run_peak_mib,
        JSON_EXTRACT(ours, CONCAT('$.nodes[', place, ']')) AS node
    FROM runs
    JOIN places ON place < JSON_LENGTH(ours, '$.nodes')
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
), gpus AS (
    SELECT time_start, run_peak_mib, place, JSON_UNQUOTE(JSON_EXTRACT(node, '$.node')) AS node_name,
        JSON_EXTRACT(node, CONCAT('$.gpus[', place, ']')) AS gpu
    FROM nodes
    JOIN places ON place < JSON_LENGTH(node, '$.gpus')
)
-- A GPU's object leaves out what is unknown, so these are NULL and never JSON's null.
SELECT FROM_UNIXTIME(time_start) AS started, node_name AS node,
    CAST(JSON_EXTRACT(gpu, '$.index') AS UNSIGNED) AS gpu_index,
    JSON_UNQUOTE(JSON_EXTRACT(gpu, '$.name')) AS model,
    -- Release 0.1 stored idle time without evidence, and no busy_upper_seconds.
    IF(JSON_EXTRACT(gpu, '$.busy_upper_seconds') IS NULL AND (
        JSON_CONTAINS(gpu, '"truncated"', '$.notes') AND JSON_EXTRACT(gpu, '$.utilization') < 96
        OR JSON_CONTAINS(gpu, '"no_prolog"', '$.notes') AND run_peak_mib = '0'
    ), NULL, CAST(JSON_EXTRACT(gpu, '$.utilization') AS DECIMAL(5, 2))) AS utilization,
    CAST(JSON_EXTRACT(gpu, '$.peak_memory_mib') AS UNSIGNED) AS peak_memory_mib,
    CAST(JSON_EXTRACT(gpu, '$.memory_total_mib') AS UNSIGNED) AS memory_total_mib,
    CAST(JSON_EXTRACT(gpu, '$.energy_joules') AS UNSIGNED) AS energy_joules,
    CAST(JSON_EXTRACT(gpu, '$.process_count') AS UNSIGNED) AS process_count,
    COALESCE(JSON_UNQUOTE(JSON_EXTRACT(gpu, '$.notes')), '[]') AS notes
FROM gpus
ORDER BY time_start, node_name, place;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version,
-- or one that has shed its GPUs.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE id_job = @job AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1'
    OR JSON_UNQUOTE(JSON_EXTRACT(ours, '$.detail')) IN ('nodes', 'totals');
