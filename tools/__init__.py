"""Commands for maintainers, run from the checkout as `python -m tools.NAME`."""
