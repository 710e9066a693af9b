"""The search on labels alone beside ART's HopSkipJump, which gets four times the queries."""

import argparse
import time

import numpy as np
import tensorflow as tf

import tfadv
from tests import known
from tests.benchmarks import common

# Each case has a model, a norm and an epsilon. The search was tuned on the first two.
CASES = [
    ("madry_tiny", "inf", 0.3),
    ("madry_tiny", "2", 2.0),
    ("wong_kolter", "inf", 0.2),
    ("wong_kolter", "2", 1.5),
    ("cifar_cnn_a_adv", "inf", 8 / 255),
    ("cifar_cnn_a_adv", "2", 0.75),
]


class Labels:
    """The model as a function that returns class indices, with a count of its queries."""

    def __init__(self, model):
        self.queries = 0
        self._run = tf.function(model, input_signature=[tf.TensorSpec(model.input_shape)])

    def __call__(self, x):
        self.queries += len(x)
        return self._run(np.asarray(x, "f")).numpy().argmax(1)


def hop_skip_jump(labels, x, y, norm, epsilon, iterations):
    """The accuracy that ART leaves. An example that is wrong already is not attacked."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    classifier = BlackBoxClassifier(lambda x: np.eye(10)[labels(x)], x.shape[1:], 10, (0, 1))
    order, is_right = float(norm), labels(x) == y
    np.random.seed(0)
    attack = HopSkipJump(classifier, 1024, norm=np.inf if norm == "inf" else 2, max_iter=iterations, verbose=False)
    found = attack.generate(x[is_right])
    sizes = np.linalg.norm((found - x[is_right]).reshape(len(found), -1), order, 1)
    return np.sum((sizes > epsilon * 1.0001) | (labels(found) == y[is_right])) / len(x), is_right.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=50)
    parser.add_argument("--iterations", type=int, default=13, help="HopSkipJump's; 13 take about 4,000 queries")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    args = parser.parse_args()
    for name, norm, epsilon in (CASES[index] for index in args.cases):
        model, x, y = known.load(common.data_folder(), name)
        x, y, labels = x[: args.examples], y[: args.examples], Labels(model)
        started = time.perf_counter()
        left, attacked = hop_skip_jump(labels, x, y, norm, epsilon, args.iterations)
        seconds, queries = time.perf_counter() - started, labels.queries // attacked
        print(f"{name}, L{norm} {epsilon:.3g}: ART leaves {left:.0%} with {queries} queries in {seconds:.1f} s")
        for most in (queries // 4, queries // 8):
            report = tfadv.evaluate(labels, (x, y), epsilon=epsilon, norm=norm, value_range=(0, 1), max_queries=most)
            seconds = report.results["seconds"]
            print(f"    tfadv {report.worst_case:.0%} of {report.clean:.0%} with {most} in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
