-- Nodes that stopped reporting: those whose GPU jobs have all had an empty comment since their last report.
-- last_reported is NULL for a node with none after @since. A node that merely had no jobs is not listed.
-- SQL cannot expand a host list, so only jobs on one node count. AccountingStorageTRES must list gres/gpu.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH runs AS (
    SELECT nodelist, time_end, COALESCE(admin_comment, '') = '' AS no_comment,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table` AS j
    -- State 8192 is RESIZING: the comment is on the run's last row.
    WHERE time_end > @since AND deleted = 0 AND time_start > 0 AND nodes_alloc = 1 AND state & 8192 = 0
        AND EXISTS (
            SELECT 1 FROM tres_table AS t
            WHERE t.type = 'gres' AND t.name REGEXP '^(gpu|shard|mps)(:|$)'
                AND LOCATE(CONCAT(',', t.id, '='), CONCAT(',', j.tres_alloc))
        )
), owed AS (
    -- A record may take some minutes to arrive.
    SELECT nodelist AS node, time_end, ours IS NOT NULL AS reported
    FROM runs
    WHERE ours IS NOT NULL OR (no_comment AND time_end < UNIX_TIMESTAMP() - 600)
), latest AS (
    SELECT node, MAX(time_end) AS last_report FROM owed WHERE reported GROUP BY node
)
SELECT owed.node, FROM_UNIXTIME(MAX(last_report)) AS last_reported,
    COUNT(*) AS missed_runs, FROM_UNIXTIME(MAX(time_end)) AS last_missed
FROM owed
LEFT JOIN latest ON latest.node = owed.node
WHERE NOT reported AND time_end > COALESCE(last_report, 0)
GROUP BY owed.node
ORDER BY missed_runs DESC, owed.node;

-- GPU jobs that say nothing of one node: they had several, or a comment that this cannot read.
SELECT COUNT(*) AS skipped_rows
FROM `mycluster_job_table` AS j
WHERE time_end > @since AND deleted = 0 AND time_start > 0
    AND (nodes_alloc > 1 OR (admin_comment <> ''
        AND JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') IS NULL))
    AND EXISTS (
        SELECT 1 FROM tres_table AS t
        WHERE t.type = 'gres' AND t.name REGEXP '^(gpu|shard|mps)(:|$)'
            AND LOCATE(CONCAT(',', t.id, '='), CONCAT(',', j.tres_alloc))
    );
