"""Kernels on sound: WAV files, spectra, and the layers of speech models."""
