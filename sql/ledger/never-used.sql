-- Runs that ended after @since and never started a process on any of their GPUs, largest first.
-- Only a run that was measured whole can be shown to be one.
SET @since = CAST(COALESCE(@since, UNIX_TIMESTAMP() - 30 * 86400) AS UNSIGNED);

SELECT job, `user`, account, FROM_UNIXTIME(time_end) AS ended, ROUND(gpu_ms / 3600000, 2) AS gpu_hours
FROM gpu_run AS r
WHERE cluster = 'mycluster' AND time_end > @since
    AND measured_ms = gpu_ms AND busy_ms = 0 AND peak_memory_mib = 0
    AND notes NOT REGEXP 'truncated|missing_'
    AND (busy_upper_ms IS NOT NULL OR notes NOT REGEXP 'no_prolog|legacy') -- release 0.1 asked for no evidence
    AND NOT EXISTS (SELECT 1 FROM gpu_device AS d WHERE d.run_id = r.run_id AND d.process_count > 0)
ORDER BY gpu_ms DESC, id_job;
