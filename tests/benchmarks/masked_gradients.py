"""Disguises of one MNIST model. None should look more robust than the plain model."""

import argparse

import tfadv
from tests import known
from tests.benchmarks import common
from tests.benchmarks.disguises import DISGUISES


def main():
    disguises = {"plain": lambda model: model, **DISGUISES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="madry_tiny", choices=known.EPSILONS)
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--epsilon", type=float, default=0.3)
    parser.add_argument("--only", nargs="+", choices=disguises, default=disguises)
    args = parser.parse_args()
    model, x, y = known.load(common.data_folder(), args.model)
    common.row("model", "clean", "worst case", "status", "failed checks", "calls for each", "seconds")
    for name in args.only:
        data = x[: args.size], y[: args.size]
        report = tfadv.evaluate(disguises[name](model), data, epsilon=args.epsilon, value_range=(0, 1), curve=[])
        figures, results = (f"{100 * value:.1f}" for value in (report.clean, report.worst_case)), report.results
        failed = ", ".join(check["name"] for check in results["checks"] if not check["passed"])
        common.row(
            name, *figures, report.status, failed, results["model_calls"] // args.size, round(results["seconds"])
        )


if __name__ == "__main__":
    main()
