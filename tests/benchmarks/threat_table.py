"""Each threat on MNIST, ResNet-50 and a segmenter; and the manual's picture of them.

python -m tests.benchmarks.threat_table mnist | resnet50 | camvid | picture
"""

import sys

import numpy as np
import skimage
from matplotlib.figure import Figure
from PIL import Image

import tfadv
from tests import known
from tests.benchmarks import common, new_tasks
from tfadv.io import hub
from tfadv.threats import L0, L1, Corruptions, Patch, Spatial

PHOTOS = [L1(5000), L0(50), Patch(24), Spatial(10, 8, 0.1), Corruptions(3)]


def table(model, data, task, threats, value_range, effort):
    for threat in threats:
        report = tfadv.evaluate(model, data, task, threat=threat, value_range=value_range, effort=effort, curve=[])
        figures = f"{report.clean:.1%} to {report.worst_case:.1%}", report.status, f"{report.results['seconds']:.1f} s"
        common.row(report.results["examples"], threat.describe(), *figures)


def mnist():
    model, x, y = known.load(common.data_folder(), "wong_kolter")
    table(
        model, (x[:200], y[:200]), None, [L1(5), L0(10), Patch(3), Spatial(10, 1), Corruptions(3)], (0, 1), "standard"
    )


def resnet50():
    model, data = tfadv.zoo.load("resnet50"), common.imagenet(np.s_[40:56])
    table(model, data, None, PHOTOS, (0, 255), "quick")
    seconds = common.seconds(lambda: model.predict(np.tile(data[0], (22, 1, 1, 1)), verbose=0))
    print(f"Predicting 22 versions of each takes {seconds:.1f} s")


def camvid():
    model, task, _, data, *_ = new_tasks.dice()
    table(model, data, task, PHOTOS, (0, 255), "quick")


def picture():
    model, x = (
        tfadv.zoo.load("resnet50"),
        np.array(Image.fromarray(skimage.data.coffee()[:, 100:500]).resize((224, 224)))[None],
    )
    names, figure = hub.imagenet_classes(), Figure(figsize=(11, 2.4), layout="constrained")
    threats = [L1(5000), L0(50), Patch(40), Spatial(30, 20, 0.1), Corruptions(5)]
    versions = [x, *(tfadv.Houdini(model, threat=one, value_range=(0, 255), steps=40)(x) for one in threats)]
    titles = "clean", "L1 5000", "50 pixels", "a 40x40 patch", "a turned camera", "a corruption"
    for axes, title, version in zip(figure.subplots(1, 6), titles, versions, strict=True):
        axes.imshow(np.asarray(version)[0])
        axes.set(title=title, xlabel=names[np.argmax(model(version))].split(",")[0], xticks=[], yticks=[])
    figure.savefig("docs/images/threats.jpg", dpi=120, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    {"mnist": mnist, "resnet50": resnet50, "camvid": camvid, "picture": picture}[sys.argv[1]]()
