"""Where a report's runs come from: sacct, saved text or the database."""
