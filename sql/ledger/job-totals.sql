-- One job's totals, with a row for each time that it ran. NULL is unknown, and the notes say why.
-- @job is the raw id, which sacct calls JobIDRaw.
SET @job = CAST(COALESCE(@job, 1234) AS UNSIGNED);

SELECT job, FROM_UNIXTIME(time_start) AS started, gpu_count, gpu_seconds, measured_gpu_seconds, busy_seconds,
    ROUND(utilization, 2) AS utilization, peak_memory_mib, energy_joules, notes
FROM gpu_job_usage
WHERE cluster = 'mycluster' AND id_job = @job
ORDER BY time_start;
