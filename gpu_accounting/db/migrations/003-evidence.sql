-- The upper end of busy time. The view hides idle time that was stored without evidence.

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_run' AND column_name = 'busy_upper_ms'),
    'DO 0',
    'ALTER TABLE gpu_run ADD busy_upper_ms BIGINT');

PREPARE widen FROM @widen;

EXECUTE widen;

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_node' AND column_name = 'busy_upper_ms'),
    'DO 0',
    'ALTER TABLE gpu_node ADD busy_upper_ms BIGINT');

PREPARE widen FROM @widen;

EXECUTE widen;

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_device' AND column_name = 'busy_upper_ms'),
    'DO 0',
    'ALTER TABLE gpu_device ADD busy_upper_ms BIGINT, ADD driver_version VARCHAR(32), ADD unconstrained SMALLINT');

PREPARE widen FROM @widen;

EXECUTE widen;

CREATE OR REPLACE SQL SECURITY INVOKER VIEW gpu_job_usage AS
SELECT run_id, cluster, id_job, job, job_name, `user`, account, `partition`, qos, state,
    time_submit, time_start, time_end, node_count,
    elapsed_ms / 1000.0 AS elapsed_seconds,
    milligpus / 1000.0 AS gpu_count,
    gpu_ms / 1000.0 AS gpu_seconds,
    CASE WHEN busy_upper_ms IS NULL AND (
        INSTR(notes, 'truncated') AND busy_ms < 0.96 * measured_ms
        OR (INSTR(notes, 'no_prolog') OR INSTR(notes, 'legacy')) AND busy_ms = 0 AND peak_memory_mib = 0
    ) THEN 0 ELSE measured_ms END / 1000.0 AS measured_gpu_seconds,
    CASE WHEN busy_upper_ms IS NULL AND (
        INSTR(notes, 'truncated') AND busy_ms < 0.96 * measured_ms
        OR (INSTR(notes, 'no_prolog') OR INSTR(notes, 'legacy')) AND busy_ms = 0 AND peak_memory_mib = 0
    ) THEN NULL ELSE busy_ms END / 1000.0 AS busy_seconds,
    100.0 * CASE WHEN busy_upper_ms IS NULL AND (
        INSTR(notes, 'truncated') AND busy_ms < 0.96 * measured_ms
        OR (INSTR(notes, 'no_prolog') OR INSTR(notes, 'legacy')) AND busy_ms = 0 AND peak_memory_mib = 0
    ) THEN NULL ELSE busy_ms END / NULLIF(measured_ms, 0) AS utilization,
    peak_memory_mib, peak_memory_upper_mib, energy_joules, notes
FROM gpu_run;
