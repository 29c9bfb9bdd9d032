"""Rewrites that suit every CPU."""
