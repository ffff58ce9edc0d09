"""Draw the README's chart from what `run.py --json` saved: chart.py TIMES.json CHART.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path

from rows import GROUPS
from run import NO_PEERS

LEFT, PER_DECADE, LINE = 260, 140, 19


def x_of(ratio):
    return round(LEFT + PER_DECADE * math.log10(ratio / 0.5))


def main(times_file, chart_file):
    times, ratios = json.loads(Path(times_file).read_text()), {}
    for row in GROUPS["specialist"]:
        peers = [t for form, t in times[row.key].items() if form not in NO_PEERS]
        ratios[row.label] = min(peers) / times[row.key]["ophost"]
    bottom = 40 + LINE * len(ratios)
    parts = ['<text x="10" y="20" font-weight="bold">Times as fast as the fastest peer</text>']
    for tick in (1, 4, 10, 100):
        parts.append(f'<path d="M{x_of(tick)} 32V{bottom}" stroke="#ccc"/>')
        parts.append(
            f'<text x="{x_of(tick)}" y="{bottom + 15}" text-anchor="middle">{tick}x</text>'
        )
    for number, label in enumerate(sorted(ratios, key=ratios.get, reverse=True)):
        ratio, y = ratios[label], 38 + LINE * number
        start, end = sorted((x_of(1), x_of(ratio)))
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        parts += [
            f'<text x="{LEFT - 20}" y="{y + 11}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{start}" y="{y}" width="{end - start}" height="14" fill="{colour}"/>',
            f'<text x="{end + 5}" y="{y + 11}">{ratio:.{0 if ratio >= 10 else 1}f}x</text>',
        ]
    size = f'width="740" height="{bottom + 25}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    lines = [opening, f'<rect {size} fill="white"/>', *parts, "</svg>"]
    Path(chart_file).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
