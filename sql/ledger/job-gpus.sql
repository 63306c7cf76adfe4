-- What each of one job's GPUs did. NULL is unknown, and the notes say why.
-- @job is the raw id, which sacct calls JobIDRaw.
SET @job = CAST(COALESCE(@job, 1234) AS UNSIGNED);

SELECT FROM_UNIXTIME(r.time_start) AS started, d.node, d.gpu_index, d.name AS model,
    -- Release 0.1 stored idle time without evidence, and no busy_upper_ms.
    IF(d.busy_upper_ms IS NULL AND (
        FIND_IN_SET('truncated', d.notes) AND d.busy_ms < 0.96 * d.measured_ms
        OR d.notes REGEXP 'no_prolog|legacy' AND r.peak_memory_mib = 0
    ), NULL, ROUND(100.0 * d.busy_ms / NULLIF(d.measured_ms, 0), 2)) AS utilization,
    d.peak_memory_mib, d.memory_total_mib, d.energy_joules, d.process_count, d.notes
FROM gpu_run AS r
JOIN gpu_device AS d ON d.run_id = r.run_id
WHERE r.cluster = 'mycluster' AND r.id_job = @job
ORDER BY r.time_start, d.node, d.place;
