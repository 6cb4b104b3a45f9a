"""The `faithful-ops` command."""
