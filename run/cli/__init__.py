"""The terminal over run/: flags, subcommands, progress and signals, tables and plots."""
