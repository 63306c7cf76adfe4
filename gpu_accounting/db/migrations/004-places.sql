-- A run's one node and one model, by which the database can sum and price it without reading its GPUs.
-- A typed run without a record may also have had GPUs without a type, so its model is left unknown.

SET @widen = IF(EXISTS (SELECT 1 FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name = 'gpu_run' AND column_name = 'sole_node'),
    'DO 0',
    'ALTER TABLE gpu_run ADD sole_node VARCHAR(128), ADD sole_model VARCHAR(128)');

PREPARE widen FROM @widen;

EXECUTE widen;

UPDATE gpu_run SET
    sole_node = (SELECT NULLIF(MIN(node), '') FROM gpu_node WHERE gpu_node.run_id = gpu_run.run_id AND node_count = 1),
    sole_model = (
        SELECT CASE
            WHEN COUNT(name) = 0 THEN IF(gpu_types = '', '', NULL)
            WHEN COUNT(name) = COUNT(*) AND MIN(name) = MAX(name) AND SUM(gpu_device.milligpus) = gpu_run.milligpus
                THEN MIN(name)
        END
        FROM gpu_device WHERE gpu_device.run_id = gpu_run.run_id
    )
WHERE sole_node IS NULL AND sole_model IS NULL;
