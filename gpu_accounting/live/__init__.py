"""The present: a running job's GPUs, a node's, and the cluster's free ones."""
