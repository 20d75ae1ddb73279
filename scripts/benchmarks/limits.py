"""The largest model, the largest vocabulary and the most tensors, each run once."""

import json
import os

from timing import PORT, UNTRAINED, make, print_head, print_row, run, run_afresh


def measure(options):
    source, output = options.work / "input", options.work / "ours"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    inputs = [
        ("hollow", round(1.15 * memory / 4e9, 1), []),
        ("large_vocabulary", 2, ["--dtype", "bf16"]),
        ("large_vocabulary_in_ranks", 2, []),
        ("many_experts", 48, []),
    ]
    print_head("Input", "Output", "Default run", "Unchecked")
    for kind, size, flags in inputs:
        make(kind, source, size)
        usages = [
            run_afresh([*PORT, source, output, *flags, way], output, source) for way in (UNTRAINED, "--no-verify")
        ]
        written = json.loads((output / "port_report.json").read_text())
        print_row(f"{kind} {size}", f"{len(written['tensors']):,} tensors, {written['bytes'] / 1e9:.1f} GB", *usages)
    make("deepseek_count", source, 0)
    print_row("deepseek_count, `inspect`", "", run([*PORT, "inspect", source]), "")
