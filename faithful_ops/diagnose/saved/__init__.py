"""A folder that proves a file on another machine: what is in it, and the script that goes with it."""
