"""Whether rows may share a run, and how they are joined and split."""
