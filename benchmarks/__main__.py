"""Run the benchmarks and write results/benchmarks.csv."""

import argparse
import csv
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import methods, networks
from benchmarks.timing import BenchmarkRow


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="methods, stages, launches, or networks such as updn (default: all)")
    parser.add_argument("--peer", type=Path, help="a checkout of MILVLG/openvqa")
    parser.add_argument("--evaluator", type=Path, help="a checkout of GT-Vision-Lab/VQA, converted to Python 3")
    parser.add_argument("--precision", choices=["auto", "float32"], default="auto", help="the networks' precision")
    parser.add_argument("--rounds", type=int, default=3, help="how many times each implementation is timed")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="the inputs' seed (default: random)")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.csv"), help="the output file")
    return parser.parse_args()


def run_benchmarks(args: argparse.Namespace, directory: Path) -> Iterator[BenchmarkRow]:
    """Run the benchmarks that `args.only` selects, with their temporary files in `directory`."""
    if args.only == ["stages"]:
        from benchmarks import stages

        return stages.measure_stages(directory, args.evaluator, args.rounds, args.seed)
    if args.only == ["methods"]:
        return methods.measure_methods(directory, args.rounds, args.seed, args.precision)
    return networks.measure_networks(directory, args.peer, args.only, args.rounds, args.seed, args.precision)


def main() -> None:
    args = parse_arguments()
    print(f"Seed {args.seed}")
    if args.only == ["launches"]:
        from benchmarks import launches

        launches.print_launch_counts(args.peer, args.seed)
        return
    args.out.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as directory, args.out.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "baseline", "ratio", "seconds", "baseline_seconds", "items", "note"])
        for row in run_benchmarks(args, Path(directory)):
            measurements = [row.speedup, row.seconds, row.baseline_seconds, row.item_count]
            writer.writerow([row.case, row.baseline, *measurements, row.note])
            comparison = f"{row.speedup:5.1f}× {row.baseline}" if row.speedup else ""
            rate = row.item_count / row.seconds
            print(f"{row.case:26}{row.seconds:8.3f} s {rate:9,.0f} per second  {comparison:22}{row.note}", flush=True)


main()
