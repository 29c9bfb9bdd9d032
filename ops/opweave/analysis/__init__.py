"""Read-only facts about a Graph."""
