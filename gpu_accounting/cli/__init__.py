"""The commands: arguments in, messages and exit statuses out."""
