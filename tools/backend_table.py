#!/usr/bin/env python3
"""Writes the table of what has run into docs/backends.md.

Its rows come from docs/checked.tsv, which `skiff check --record` adds to, and from docs/checked-otherwise.tsv, which
lists what that command has not counted.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
BEGIN, END = "<!-- Written by tools/backend_table.py -->\n", "<!-- End of the table -->\n"
STATES = {
    "hardware": "Ran on hardware",
    "software": "Ran on a software driver",
    "emulated": "Ran under emulation",
    "compiled": "Only compiled",
}

Row = dict[str, str]


def rows_of(lines: list[str]) -> list[Row]:
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def recorded_rows(path: Path) -> list[Row]:
    version, *lines = path.read_text().splitlines()
    if version != "skiff-check 1":
        sys.exit(f"error: {path} is not a record of checks in version 1")
    # A later run of the same cases replaces an earlier one.
    latest = {(row["backend"], row["device"], row["cases"]): row for row in rows_of(lines)}
    for row in latest.values():
        counts = [f"{int(row[kind]):,} {kind}" for kind in ("passed", "failed", "unsupported") if row[kind] != "0"]
        row["checked"] = f"`{row['cases']}`: {', '.join(counts)}."
        if row["backend"] == "interpreter":
            row["state"] = "emulated"
    return list(latest.values())


def table(rows: list[Row]) -> str:
    checks: defaultdict[tuple[str, int, str], list[str]] = defaultdict(list)
    for row in rows:
        checks[row["backend"], list(STATES).index(row["state"]), row["device"]].append(row["checked"])
    lines = ["| Back end | State | Device | Checked with |", "|---|---|---|---|"]
    for (backend, state, device), texts in sorted(checks.items()):
        cells = [f"`{backend}`", list(STATES.values())[state], device, " ".join(texts)]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if the table is out of date")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the three files")
    arguments = parser.parse_args()
    docs: Path = arguments.docs
    page = docs / "backends.md"
    rows = recorded_rows(docs / "checked.tsv") + rows_of((docs / "checked-otherwise.tsv").read_text().splitlines())
    old = page.read_text()
    new = old[: old.index(BEGIN)] + BEGIN + "\n" + table(rows) + "\n" + old[old.index(END) :]
    if not arguments.check:
        page.write_text(new)
    elif new != old:
        sys.exit(f"error: the table in {page} is out of date: edit the .tsv files, and run tools/backend_table.py")


if __name__ == "__main__":
    main()
