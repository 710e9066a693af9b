"""The dense NRDM export's time for one image, beside the live layer's. Run it with TF_ENABLE_ONEDNN_OPTS=1 and 0."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfadv
from tests.benchmarks import common


def served(folder):
    """Loads an export as a server does."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def["serving_default"]
    return session.make_callable(signature.outputs["adversarial"].name, [signature.inputs["images"].name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--xla", action="store_true", help="also time an export with xla=True")
    args = parser.parse_args()
    print(f"TensorFlow {tf.__version__}, oneDNN {os.environ.get('TF_ENABLE_ONEDNN_OPTS')}")
    image = common.imagenet(slice(40, 41))[0].astype(np.float32)
    nrdm = tfadv.NRDM(preset="dense", epsilon=16, value_range=(0, 255))

    calls = {"live layer": lambda: nrdm(image).numpy()}
    first = [common.seconds(calls["live layer"])]
    with tempfile.TemporaryDirectory() as temporary:
        for name in ["export", "export, xla=True"][: 1 + args.xla]:
            folder = Path(temporary, str(len(calls)))
            nrdm.export(folder, verbose=False, xla="xla" in name)
            run = served(folder)
            calls[name] = lambda run=run: run(image)
            first.append(common.seconds(calls[name]))
    later = common.race(list(calls.values()), args.rounds)

    common.row(f"one image of {image.shape[1]} px", "first call, s", "later calls, s", "against the live layer")
    for name, once, median in zip(calls, first, later, strict=True):
        common.row(name, f"{once:.1f}", f"{median:.2f}", f"{median / later[0]:.2f}")


if __name__ == "__main__":
    main()
