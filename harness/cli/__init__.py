"""The command line. Each command imports its dependencies only when it runs, so that `--help` is fast."""
