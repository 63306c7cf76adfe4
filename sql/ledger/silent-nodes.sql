-- Nodes that stopped reporting: those that have sent no record for any GPU job since their last report.
-- last_reported is NULL for a node with none after @since. A node that merely had no jobs is not listed.
-- It is `gpu-accounting repair` that enters the missed runs, so this is as fresh as the last repair.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

WITH owed AS (
    SELECT n.node, r.time_end, n.kind <> 'missing' AS reported
    FROM gpu_run AS r
    JOIN gpu_node AS n ON n.run_id = r.run_id
    WHERE r.cluster = 'mycluster' AND r.time_end > @since
), latest AS (
    -- Not a window function: MariaDB works out MAX over a window afresh for each row.
    SELECT node, MAX(time_end) AS last_report FROM owed WHERE reported GROUP BY node
)
SELECT owed.node, FROM_UNIXTIME(MAX(last_report)) AS last_reported,
    COUNT(*) AS missed_runs, FROM_UNIXTIME(MAX(time_end)) AS last_missed
FROM owed
LEFT JOIN latest ON latest.node = owed.node
WHERE NOT reported AND time_end > COALESCE(last_report, 0)
GROUP BY owed.node
ORDER BY missed_runs DESC, owed.node;
