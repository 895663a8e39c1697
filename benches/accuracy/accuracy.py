"""Measures each summary's error against its bytes, and fails if bounds or clusters are worse than is stated."""

import argparse
import sys
from itertools import chain
from pathlib import Path

import clustering
import series
import sketches
from folded import Point
from matplotlib.figure import Figure

STYLES = {"uniform": "--", "skewed": "-", "moons": "-"}


def plot(points: list[Point], path: Path) -> None:
    points = [point for point in points if point.data in STYLES and point.error > 0]
    figure, questions = Figure((13, 11), layout="constrained"), dict.fromkeys(point.question for point in points)
    for axes, question in zip(figure.subplots(3, 3).flat, questions, strict=True):
        asked = [point for point in points if point.question == question]
        for colour, summary in enumerate(dict.fromkeys(point.summary for point in asked)):
            axes.plot([], [], color=f"C{colour}", label=summary)
            for data, style in STYLES.items():
                line = sorted((point.size, point.error) for point in asked if (point.summary, point.data) == (summary, data))
                axes.plot(*zip(*line), linestyle=style, marker=".", color=f"C{colour}")
        axes.set(title=question, xlabel="bytes", xscale="log", yscale="log", xlim=(15, 300_000))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.suptitle("Solid: skewed data. Dashed: uniform data.")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="with a tenth of the events")
    parser.add_argument("--plot", type=Path, help="draw the results here")
    parser.add_argument("--series", type=Path, nargs="*", default=[], help="CSV files whose last column is a further series")
    args = parser.parse_args()

    points = []
    for point in chain(sketches.measure(args.quick), clustering.measure(args.quick), series.measure(args.quick, args.series)):
        points.append(point)
        if not args.quick:
            print(f"{point.summary:25} {point.data:10} {point.size:9,.0f} bytes  {point.error:8.2g}  {point.remark}", flush=True)
    if args.plot:
        plot(points, args.plot)
    failures = [f"{point.summary} on {point.data} data: {point.failure}; {point.remark}" for point in points if point.failure]
    for summary in dict.fromkeys(point.summary for point in points if point.held):
        held = [own for point in points if point.summary == summary for own in point.held]
        print(f"{summary}: {sum(held) / len(held):.1%} of {len(held)} bounds held")
        # Three standard deviations below what is stated.
        if sum(held) < 0.95 * len(held) - 3 * (0.05 * 0.95 * len(held)) ** 0.5:
            failures.append(f"the bounds of {summary} miss too often")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
