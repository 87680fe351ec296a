"""The `text-env` command, one module a subcommand."""
