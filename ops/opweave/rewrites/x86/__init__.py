"""Rewrites for the blocked channel layout that onnxruntime uses on x86."""
