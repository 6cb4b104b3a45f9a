"""What `check` and `verify` return, and how it is shown."""
