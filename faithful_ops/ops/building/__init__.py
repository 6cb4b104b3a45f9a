"""The pieces that kernels build graphs from. No kernel lives here."""
