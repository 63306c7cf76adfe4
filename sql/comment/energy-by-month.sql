-- The GPUs' energy by the month in which a run ended, in the session's time zone.
-- kwh covers only what was metered, so it is a lower bound where either count after it is not 0, or where
-- jobs never reported. Shard jobs have no energy. @since is by default the start of last year.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP(MAKEDATE(YEAR(NOW()) - 1, 1))) AS UNSIGNED);

WITH runs AS (
    SELECT DATE_FORMAT(FROM_UNIXTIME(time_end), '%Y-%m') AS `month`,
        JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0
), figures AS (
    -- NULLIF keeps JSON's null, which is unknown, from being cast to 0.
    SELECT `month`,
        CAST(NULLIF(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.energy_joules')), 'null') AS UNSIGNED) AS joules,
        JSON_UNQUOTE(JSON_EXTRACT(ours, '$.notes')) AS notes,
        JSON_LENGTH(JSON_EXTRACT(ours, '$.nodes[*].gpus[*]')) AS gpus,
        JSON_LENGTH(JSON_EXTRACT(ours, '$.nodes[*].gpus[*].energy_joules')) AS metered_gpus
    FROM runs
    WHERE JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')) = '1'
)
SELECT `month`, COUNT(*) AS runs,
    ROUND(SUM(joules) / 3600000, 3) AS kwh,
    COUNT(*) - COUNT(joules) AS runs_without_energy,
    COUNT(IF(joules IS NOT NULL AND (notes REGEXP 'missing_|no_prolog' OR metered_gpus < gpus), 1, NULL))
        AS runs_with_part
FROM figures
GROUP BY `month`
ORDER BY `month`;

-- Comments that this cannot read: other text before ours, a JS1 blob, another tool's, a later version.
SELECT COUNT(*) AS skipped_rows
FROM (
    SELECT JSON_EXTRACT(IF(JSON_VALID(admin_comment), admin_comment, NULL), '$.gpu_accounting') AS ours
    FROM `mycluster_job_table`
    WHERE time_end > @since AND deleted = 0 AND admin_comment <> ''
) AS commented
WHERE ours IS NULL OR COALESCE(JSON_UNQUOTE(JSON_EXTRACT(ours, '$.v')), '') <> '1';
