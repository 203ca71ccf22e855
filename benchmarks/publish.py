"""Turn a saved race into Markdown tables, and plot its time against memory."""

import argparse
import json
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.measure import Row


def plot(rows: list[Row], hardware: str) -> Figure:
    """The rows of one loss at one token count."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    ours = []
    for row in rows:
        if row.seconds and row.contender == "floor":
            axes.axhline(row.seconds * 1e3, color="grey", linestyle="--", label="the bare products")
        elif row.seconds and row.extra_bytes is not None:
            point, name = (row.extra_bytes / 2**20, row.seconds * 1e3), row.contender
            if name == "opdkern":
                ours.append(point)
                name = f"{row.max_workspace >> 20:,}" if row.max_workspace else "none"
            else:
                axes.plot(*point, "s", color="black")
            axes.annotate(name, point, xytext=(4, 6), textcoords="offset points", fontsize=9)
    axes.plot(*zip(*sorted(ours), strict=True), "o-", label="opdkern, exact, by max_workspace in MiB")
    axes.margins(0.12)
    axes.set(xlabel="extra memory, MiB", ylabel="forward and backward, ms", xlim=(0, None), ylim=(0, None))
    axes.set_title(f"{rows[0].loss}, {rows[0].tokens:,} tokens, {hardware}")
    axes.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("race", type=Path, help="what the race's --json saved")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a picture of the first table, such as race.png")
    args = parser.parse_args(argv)
    saved = json.loads(args.race.read_text())
    rows = [Row(**fields) for fields in saved["rows"]]
    tables = [list(table) for _, table in groupby(rows, lambda row: (row.loss, row.tokens))]
    print(*map(report.table, tables), sep="\n")
    if args.plot:
        plot(tables[0], saved["environment"]["hardware"]).savefig(args.plot)


if __name__ == "__main__":
    main()
