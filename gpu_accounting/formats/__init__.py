"""Pure readers and writers of the comment and of sacct's text."""
