"""Boosted trees. Each library's reader describes its trees as `Tree`, and `assembly` makes one kernel node of them."""
