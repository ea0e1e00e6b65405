"""Plot the warm speedups that `compare.py --json` wrote: chart.py RESULTS.json OUTPUT.svg."""

import json
import sys
from html import escape
from pathlib import Path

LEFT_MARGIN, PLOT_WIDTH, ROW_HEIGHT = 240, 420, 22


def render_chart(results):
    ratios = {name: baseline["warm"] / candidate["warm"] for name, (candidate, baseline) in results.items()}
    scale, height = PLOT_WIDTH / max(ratios.values()), ROW_HEIGHT * (len(ratios) + 2)
    elements = [f'<text x="{LEFT_MARGIN}" y="18" font-weight="bold">Times as fast as TensorFlow, warm</text>']
    for row, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y = ROW_HEIGHT * row + 30
        elements += [
            f'<text x="{LEFT_MARGIN - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT_MARGIN}" y="{y}" width="{ratio * scale:.0f}" height="16" fill="#2b6cb0"/>',
            f'<text x="{LEFT_MARGIN + ratio * scale + 6:.0f}" y="{y + 13}">{ratio:.0f}</text>',
        ]
    size = f'width="{LEFT_MARGIN + PLOT_WIDTH + 40}" height="{height}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *elements, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(render_chart(json.loads(Path(sys.argv[1]).read_text())))
