"""Meanings that dialects share. A dialect translates its names, layouts and quirks, then calls these."""
