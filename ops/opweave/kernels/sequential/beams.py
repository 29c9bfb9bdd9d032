"""Beam search over two LoD levels: the prefixes of each source, and the candidates of each prefix."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.sequential.lod import check, from_lengths, owners, pack, unpack


def step(
    last_ids: Array,
    last_scores: Array,
    ids: Array | None,
    scores: Array,
    lod: Array | None,
    *,
    level: int,
    width: int,
    end_id: int,
    accumulated: bool,
) -> list[Array]:
    """The ids and scores of each source's best candidates, their LoD, and the prefix of each."""
    levels = unpack(lod) or [np.array([0, len(scores)])]
    sources = levels[level]
    for below in levels[level + 1 :]:
        sources = below[sources]
    source_of = owners(check(sources, len(scores), "its LoD"))
    scores = scores.reshape(len(scores), int(np.prod(scores.shape[1:])))
    ended, before = last_ids.reshape(len(scores), 1) == end_id, last_scores.reshape(len(scores), 1)
    totals = np.where(ended, before, scores if accumulated else before + np.log(scores))
    words = np.where(ended, end_id, np.arange(scores.shape[1]) if ids is None else ids.reshape(scores.shape))
    # A prefix that has ended is its own only candidate. Of equal scores, a later prefix's comes first.
    prefixes, columns = np.nonzero(~ended | (np.arange(scores.shape[1]) == 0))
    order = np.lexsort((-prefixes, -totals[prefixes, columns], source_of[prefixes]))
    ranked = source_of[prefixes[order]]
    best = order[np.arange(len(order)) - np.searchsorted(ranked, ranked) < width]
    going = np.isin(source_of[prefixes[best]], source_of[prefixes[best]][~ended[prefixes[best], 0]])
    best = best[going][np.argsort(prefixes[best[going]], kind="stable")]
    chosen = prefixes[best], columns[best]
    candidates = from_lengths(np.bincount(chosen[0], minlength=len(scores)))
    ids_out = words[chosen].astype(np.int64)[:, None]
    return [ids_out, totals[chosen][:, None], pack(sources, candidates), chosen[0].astype(np.int32)]


def decode(ids: Sequence[Array], scores: Sequence[Array], lods: Sequence[Array], *, end_id: int) -> list[Array]:
    """Follows each source's last candidates back through the steps. Its sentences come best first."""
    steps = list(map(unpack, lods))
    if not steps or not len(ids) == len(scores) == len(steps) or any(len(levels) != 2 for levels in steps):
        raise ValueError("it needs ids and scores for each step, with two LoD levels")
    count = len(steps[0][0]) - 1
    # For each sentence: its source, and its row in the step at hand.
    sources, rows = np.zeros(0, np.int64), np.zeros(0, np.int64)
    parts = []
    for words, totals, (prefixes, candidates) in zip(ids[::-1], scores[::-1], steps[::-1], strict=True):
        source_of = owners(candidates[prefixes])
        fresh, older = np.flatnonzero(~np.isin(source_of, sources)), len(rows)
        sources, rows = np.concatenate([sources, source_of[fresh]]), np.concatenate([rows, fresh])
        kept = np.flatnonzero((words.ravel()[rows] != end_id) | (np.arange(len(rows)) >= older))
        parts.append((kept, words.ravel()[rows[kept]], totals.ravel()[rows[kept]]))
        rows = owners(candidates)[rows]
    sentences, words, totals = (np.concatenate(column[::-1]) for column in zip(*parts, strict=True))
    finals = np.zeros(len(sources), totals.dtype)
    finals[sentences] = totals
    places = np.argsort(np.lexsort((-finals, sources)))[sentences]
    order = np.argsort(places, kind="stable")
    levels = (from_lengths(np.bincount(x, minlength=n)) for x, n in ((sources, count), (places, len(sources))))
    return [words[order], totals[order], pack(*levels)]
