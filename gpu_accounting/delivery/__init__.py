"""Moving records from the spool into the comment and the ledger."""
