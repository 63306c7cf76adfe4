-- The watcher's figures, and the interim records of running jobs.
-- MySQL's ALTER TABLE has no IF NOT EXISTS, hence the prepared statements.

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_device' AND column_name = 'sm_activity'),
    'DO 0',
    'ALTER TABLE gpu_device ADD sm_activity DOUBLE, ADD tensor_activity DOUBLE, ADD longest_idle_seconds BIGINT, ADD activity TEXT');

PREPARE widen FROM @widen;

EXECUTE widen;

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_process' AND column_name = 'step'),
    'DO 0',
    'ALTER TABLE gpu_process ADD step VARCHAR(32)');

PREPARE widen FROM @widen;

EXECUTE widen;

CREATE TABLE IF NOT EXISTS gpu_interim (
    cluster VARCHAR(128) NOT NULL,
    id_job BIGINT NOT NULL,
    time_submit BIGINT NOT NULL,
    node VARCHAR(128) NOT NULL,
    time_taken BIGINT NOT NULL,
    idle_seconds BIGINT,
    milligpus BIGINT,
    gpu_ms BIGINT,
    measured_ms BIGINT NOT NULL,
    busy_ms BIGINT,
    peak_memory_mib BIGINT,
    peak_memory_upper_mib BIGINT,
    energy_joules BIGINT,
    notes VARCHAR(1024) NOT NULL,
    record MEDIUMTEXT NOT NULL,
    PRIMARY KEY (cluster, id_job, time_submit, node)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
