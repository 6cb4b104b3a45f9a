"""The parts of `faithful-ops lift`."""
