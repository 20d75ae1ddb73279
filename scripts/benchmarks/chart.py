"""The ratios of one size as a picture."""

from matplotlib.figure import Figure


def draw(rows, path):
    figure = Figure(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    places = range(len(rows))
    for shift, key, label in ((-0.2, "default", "default run"), (0.2, "unchecked", "--no-verify")):
        bars = speed.barh([place + shift for place in places], [row.speed(key) for row in rows], 0.38, label=label)
        speed.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    bars = memory.barh(places, [row.sides["peer"].megabytes / row.sides["default"].megabytes for row in rows], 0.5)
    memory.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    speed.axvline(1, color="grey", linewidth=0.8)
    speed.set_yticks(places, [row.title for row in rows])
    speed.invert_yaxis()
    speed.set_xlabel("times faster than the peer")
    memory.set_xlabel("times less peak memory")
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{rows[0].billions:g}B parameters; the peers check nothing")
    for axes in (speed, memory):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
