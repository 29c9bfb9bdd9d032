"""From the samples of all rounds to rows, ratios and tables."""

import statistics
from collections.abc import Sequence
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
"""A `workload`, `target` and `variant`, with either its figures or an `error`."""
_DECIMALS = {"rps": 0, "p99_ms": 1, "cpu_us": 1, "p50_ms": 3, "cpu1_us": 0, "failed": 0, "pss_mb": 0, "start_s": 2}
# The first launch compiles bytecode, so the best start counts.
_OVER_ROUNDS = {"failed": sum, "start_s": min}


def summarised(samples: Sequence[Row]) -> list[Row]:
    """One row for each workload, target and variant, with the medians over the rounds."""
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for sample in samples:
        groups.setdefault(_key(sample), []).append(sample)
    rows = []
    for group in groups.values():
        row = next((sample for sample in group if "error" in sample), group[0]) | {"rounds": len(group)}
        for column in _DECIMALS.keys() & row.keys():
            row[column] = _OVER_ROUNDS.get(column, statistics.median)([sample[column] for sample in group])
        rows.append(row)
    return rows


def _key(row: Row) -> tuple[str, str, str]:
    return row["workload"], row["target"], row["variant"]


def is_sound(row: Row) -> bool:
    return "error" not in row and not row.get("failed")


def is_beaten(rows: Sequence[Row], *key: str) -> bool:
    """Whether a peer's variant has failed, or lost to another of its variants on both throughput and latency."""
    own = next((row for row in rows if _key(row) == key), None)
    rivals = [row for row in rows if _key(row)[:2] == key[:2] and is_sound(row)]
    if not (own and rivals):
        return False
    return not is_sound(own) or any(row["rps"] > own["rps"] and row["p50_ms"] < own["p50_ms"] for row in rivals)


def ratios(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """For one workload, each of opweave's figures divided by the best that any variant of any peer has."""
    ours = next((row for row in rows if row["target"] == "opweave" and is_sound(row)), None)
    peers = [
        row for row in rows if not row["target"].startswith("opweave") and row["target"] != "ort" and is_sound(row)
    ]
    found = {}
    for column in ("rps", "p50_ms", "p99_ms", "cpu_us", "pss_mb", "start_s") if ours and peers else ():
        best = (max if column == "rps" else min)(peers, key=lambda row: row[column])
        found[column] = {"to_best_peer": ours[column] / best[column], "best_peer": "/".join(_key(best)[1:])}
    return found


def print_details(workload: str, rows: Sequence[Row]) -> None:
    print(f"\n{workload:28}" + "".join(f"{column:>11}" for column in _DECIMALS))
    for row in sorted(rows, key=lambda row: -row.get("rps", 0)):
        cells = "".join(f"{row[c]:11.{d}f}" if c in row else f"{'-':>11}" for c, d in _DECIMALS.items())
        print(f"{'/'.join(_key(row)[1:]):28}" + (f"FAILED: {row['error']}" if "error" in row else cells))
    for column, ratio in ratios(rows).items():
        print(f"  opweave {column}: {ratio['to_best_peer']:.2f}x the best peer ({ratio['best_peer']})")


def print_summary(tables: dict[str, list[Row]]) -> None:
    """The table of docs/performance.md."""
    print("\n| Workload | Answers a second | Against the best peer | p50 with one client | Against the best peer |")
    print("| --- " * 5 + "|")
    for workload, rows in tables.items():
        if found := ratios(rows):
            ours = next(row for row in rows if row["target"] == "opweave")
            rps, p50 = ("{to_best_peer:.2f}x {best_peer}".format_map(found[column]) for column in ("rps", "p50_ms"))
            print(f"| {workload} | {ours['rps']:,.0f} | {rps} | {ours['p50_ms']:.3g} ms | {p50} |")
