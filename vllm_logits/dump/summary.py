"""Writes the summary that a dump prints when it ends, and that `inspect` begins with."""

from pathlib import Path

from vllm_logits.dump.readers.items import IN_MEMORY
from vllm_logits.memory import format_bytes
from vllm_logits.store import manifest

_MOST_NAMES = 100


def describe(
    folder: Path, stored: manifest.Manifest, left_out: dict[str, str], ending: str
) -> list[str]:
    records, tokens, size = (manifest.total(stored, n) for n in ("records", "tokens", "bytes"))
    rows = manifest.total(stored, "rows")
    counts = _count(records, "record") + f", {tokens:,} tokens" * bool(tokens)
    counts += f", {_count(rows, 'row')} kept" * bool(rows)
    unit, number = ("token", tokens) if tokens else ("record", records)
    counts += f", {format_bytes(size)} ({size / max(1, number):,.0f} bytes a {unit})"
    if stored["inputs"][0]["name"] != IN_MEMORY:
        counts += f", from {_count(len(stored['inputs']), 'file')}"
    lines = [f"{folder}: {counts}. {ending}"]
    lines += left_out_lines(left_out)
    if rejected := stored["rejected"]:
        lines.append(f"Skipped {_count(rejected, 'bad record')}: see {folder / manifest.REJECTS}.")
    for kind, each in stored.get("warnings", {}).items():
        lines.append(f"Warning, for {_count(each['count'], 'record')}: {warning(kind, each)}")
    return lines


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    lines = [f"Left out {name}: {why}." for name, why in list(left_out.items())[:_MOST_NAMES]]
    if (more := len(left_out) - _MOST_NAMES) > 0:
        lines.append(f"Left out {more:,} more: see left_out in {manifest.NAME}.")
    return lines


def warning(kind: str, counted: dict[str, str]) -> str:
    return f"{kind} (first at {counted['first']})."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
