"""The speed benchmark's table and plot. `python -m profiling.speed_report FILE.json` writes them again."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from grpo_ops._measure import MIB, Timing
from grpo_ops.cli.workload import PRODUCTS, Workload
from profiling.peers import FLOOR, MEMORY_SAVERS, OURS, TUNED

Case = dict[str, Any]


def is_timed(case: Case) -> bool:
    return "seconds" in case["contenders"][OURS]


def _medians(case: Case) -> dict[str, float]:
    return {name: Timing(entry["seconds"]).median for name, entry in case["contenders"].items()}


def _checked_run(case: Case, name: str) -> dict[str, Any]:
    entry = case["contenders"][name]
    return entry["tried"][entry["setting"]]


def _in_products(case: Case, seconds: float) -> str:
    floor = _medians(case).get(FLOOR)
    return "" if floor is None else f"{seconds / floor * PRODUCTS[case['workload']['head']]:.2f}"


def _lead(case: Case, rivals: list[str]) -> str:
    medians = _medians(case)
    best = min((name for name in rivals if name in medians), key=medians.__getitem__, default=None)
    return "" if best is None else f"{medians[best] / medians[OURS]:.2f}x ({best})"


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _header(*cells: str) -> list[str]:
    return [_row(*cells), "|---" * len(cells) + "|"]


def summary(cases: dict[str, Case]) -> list[str]:
    lines = _header("Case", "ms", "GEMMs", "Peak MiB", "Lead over PyTorch", "Lead over TRL, Liger, Unsloth")
    for name, case in cases.items():
        seconds, peak = _medians(case)[OURS], _checked_run(case, OURS)["peak_bytes"]
        plain = [rival for rival in case["contenders"] if rival not in (OURS, TUNED, FLOOR, *MEMORY_SAVERS)]
        leads = _lead(case, plain), _lead(case, list(MEMORY_SAVERS))
        lines.append(_row(name, f"{seconds * 1e3:,.1f}", _in_products(case, seconds), f"{peak / MIB:,.0f}", *leads))
    return lines


def details(name: str, case: Case) -> list[str]:
    lines = [
        "",
        f"## {name}",
        "",
        f"{Workload(**case['workload'])}; {len(case['contenders'][OURS]['seconds'])} rounds.",
        "",
    ]
    lines += _header("Contender", "Fastest setting", "Median ms", "Spread", "GEMMs", "Peak MiB", "Error")
    for contender, entry in case["contenders"].items():
        timing, run = Timing(entry["seconds"]), _checked_run(case, contender)
        times = f"{timing.median * 1e3:,.1f}", f"{timing.spread:.0%}", _in_products(case, timing.median)
        checks = ("", "") if contender == FLOOR else (f"{run['peak_bytes'] / MIB:,.0f}", f"{run['error']:.0e}")
        lines.append(_row(contender, entry["setting"], *times, *checks))
    if case["missing"]:
        lines += ["", *(f"- {contender} is missing: {reason}." for contender, reason in case["missing"].items())]
    return lines


def write(results: dict[str, Any], path: Path) -> str:
    """Writes the table and the plot beside `path`, and returns the table's summary."""
    cases = {name: case for name, case in results["cases"].items() if is_timed(case)}
    versions = ", ".join(f"{package} {version or 'not installed'}" for package, version in results["versions"].items())
    lines = [
        f"# Speed on {results['hardware']}",
        "",
        f"Written by `python -m profiling.speed`, route `{results['route']}`; {versions}.",
        "A GEMM is the measured time of one bare N x H x V product. Spread is the slowest run minus the fastest, over",
        "the median. Peak memory includes the gradients. Error is relative to dense fp32 PyTorch. A lead is the",
        "fastest rival's median over ours.",
        "",
        *summary(cases),
    ]
    for name, case in cases.items():
        lines += details(name, case)
    path.with_suffix(".md").write_text("\n".join(lines) + "\n")
    if importlib.util.find_spec("matplotlib") is None:
        print("No plot: matplotlib is not installed")
    else:
        plot(cases, results["hardware"], path.with_suffix(".png"))
    return "\n".join(summary(cases))


def plot(cases: dict[str, Case], hardware: str, path: Path) -> None:
    """The training cases of the first shape that has any: time as bars, and peak memory beside them."""
    from matplotlib.figure import Figure

    trained = {name: case for name, case in cases.items() if name.endswith(("frozen", "trainable"))}
    if not trained:
        return
    family = next(iter(trained)).split("-")[0]
    shown = [trained[name] for name in sorted(trained) if name.startswith(family)]
    figure = Figure(figsize=(10, 0.7 + 2.1 * -(-len(shown) // 2)), layout="constrained")
    longest = max(max(_medians(case).values()) for case in shown)
    scale, unit = (1, "s") if longest > 1 else (1e3, "ms")
    for number, case in enumerate(shown):
        axes = figure.add_subplot(-(-len(shown) // 2), min(2, len(shown)), number + 1)
        medians = {name: seconds * scale for name, seconds in _medians(case).items() if name != FLOOR}
        bars = axes.barh(
            list(medians), medians.values(), color=["#0b6e4f" if OURS in name else "#b4bcc4" for name in medians]
        )
        peaks = {name: _checked_run(case, name)["peak_bytes"] / MIB for name in medians}
        labels = [f"{value:.2f} {unit}, {peaks[name]:,.0f} MiB" for name, value in medians.items()]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(xlim=(0, 1.6 * longest * scale), xticks=[])
        axes.set_title("{batch} batch, {head} head".format(**case["workload"]).capitalize(), loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    shape = "{dtype}, {tokens:,} tokens, hidden size {hidden:,}, vocabulary {vocabulary:,}".format(
        **shown[0]["workload"]
    )
    figure.suptitle(
        f"GRPO loss, forward + backward: time and peak memory (less is better)\n{hardware}; {shape}", fontsize=11
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    print(write(json.loads(source.read_text()), source))
