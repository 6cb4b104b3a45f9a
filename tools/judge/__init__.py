"""Measuring `verify`: faults are planted in exported files, and it must catch and locate them."""
