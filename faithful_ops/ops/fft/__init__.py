"""Fourier transforms, STFT and windows. The method is in docs/algorithms.md."""
