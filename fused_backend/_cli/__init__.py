"""The `fused-backend` command: a module for each subcommand."""
