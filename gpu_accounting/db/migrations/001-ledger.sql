-- Runs, nodes, GPUs and processes.
-- slurmdbd complains of any column in its database whose collation does not end in _ci.

CREATE TABLE IF NOT EXISTS gpu_ledger_version (
    version INTEGER NOT NULL,
    PRIMARY KEY (version)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE TABLE IF NOT EXISTS gpu_run (
    run_id BIGINT NOT NULL AUTO_INCREMENT,
    cluster VARCHAR(128) NOT NULL,
    id_job BIGINT NOT NULL,
    time_submit BIGINT NOT NULL,
    id_parent BIGINT,
    job VARCHAR(128) NOT NULL,
    job_name VARCHAR(255) NOT NULL,
    user VARCHAR(255) NOT NULL,
    account VARCHAR(255) NOT NULL,
    `partition` VARCHAR(255) NOT NULL,
    qos VARCHAR(255) NOT NULL,
    state VARCHAR(32) NOT NULL,
    time_start BIGINT NOT NULL,
    time_end BIGINT NOT NULL,
    elapsed_ms BIGINT NOT NULL,
    node_count INTEGER NOT NULL,
    cpus INTEGER NOT NULL,
    gpu_types VARCHAR(255) NOT NULL,
    milligpus BIGINT,
    gpu_ms BIGINT,
    measured_ms BIGINT NOT NULL,
    busy_ms BIGINT,
    peak_memory_mib BIGINT,
    peak_memory_upper_mib BIGINT,
    energy_joules BIGINT,
    notes VARCHAR(1024) NOT NULL,
    reported_milligpus BIGINT,
    reported_gpu_ms BIGINT,
    reported_nodes MEDIUMTEXT NOT NULL,
    saw_allocation SMALLINT NOT NULL,
    detail SMALLINT NOT NULL,
    PRIMARY KEY (run_id),
    CONSTRAINT gpu_run_identity UNIQUE (cluster, id_job, time_submit),
    KEY gpu_run_account (`account`, `time_end`),
    KEY gpu_run_end (`time_end`),
    KEY gpu_run_parent (`cluster`, `id_parent`),
    KEY gpu_run_partition (`partition`, `time_end`),
    KEY gpu_run_user (`user`, `time_end`)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE TABLE IF NOT EXISTS gpu_run_source (
    run_id BIGINT NOT NULL,
    slurm_rows MEDIUMTEXT NOT NULL,
    PRIMARY KEY (run_id)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE TABLE IF NOT EXISTS gpu_node (
    run_id BIGINT NOT NULL,
    node VARCHAR(128) NOT NULL,
    kind VARCHAR(16) NOT NULL,
    epilog_ms BIGINT,
    detail SMALLINT NOT NULL,
    milligpus BIGINT,
    gpu_ms BIGINT,
    measured_ms BIGINT NOT NULL,
    busy_ms BIGINT,
    peak_memory_mib BIGINT,
    peak_memory_upper_mib BIGINT,
    energy_joules BIGINT,
    notes VARCHAR(1024) NOT NULL,
    PRIMARY KEY (run_id, node),
    KEY gpu_node_name (`node`)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE TABLE IF NOT EXISTS gpu_device (
    run_id BIGINT NOT NULL,
    node VARCHAR(128) NOT NULL,
    place INTEGER NOT NULL,
    gpu_index INTEGER,
    minor INTEGER,
    uuid VARCHAR(128),
    serial VARCHAR(128),
    name VARCHAR(128),
    memory_total_mib BIGINT,
    power_limit_watts INTEGER,
    milligpus BIGINT,
    gpu_ms BIGINT,
    measured_ms BIGINT NOT NULL,
    busy_ms BIGINT,
    peak_memory_mib BIGINT,
    peak_memory_upper_mib BIGINT,
    energy_joules BIGINT,
    notes VARCHAR(1024) NOT NULL,
    process_count INTEGER,
    first_start BIGINT,
    last_end BIGINT,
    PRIMARY KEY (run_id, node, place)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE TABLE IF NOT EXISTS gpu_process (
    run_id BIGINT NOT NULL,
    node VARCHAR(128) NOT NULL,
    place INTEGER NOT NULL,
    ordinal INTEGER NOT NULL,
    pid BIGINT NOT NULL,
    start_us BIGINT NOT NULL,
    milliseconds BIGINT NOT NULL,
    utilization SMALLINT,
    memory_utilization SMALLINT,
    peak_memory_mib BIGINT,
    PRIMARY KEY (run_id, node, place, ordinal)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;

CREATE OR REPLACE SQL SECURITY INVOKER VIEW gpu_job_usage AS
SELECT run_id, cluster, id_job, job, job_name, `user`, account, `partition`, qos, state,
    time_submit, time_start, time_end, node_count,
    elapsed_ms / 1000.0 AS elapsed_seconds,
    milligpus / 1000.0 AS gpu_count,
    gpu_ms / 1000.0 AS gpu_seconds,
    measured_ms / 1000.0 AS measured_gpu_seconds,
    busy_ms / 1000.0 AS busy_seconds,
    100.0 * busy_ms / NULLIF(measured_ms, 0) AS utilization,
    peak_memory_mib, peak_memory_upper_mib, energy_joules, notes
FROM gpu_run;
