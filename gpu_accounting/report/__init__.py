"""From a source of jobs to what the reader sees."""
