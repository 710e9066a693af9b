import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np


def start(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("distributed.py"), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **environment})


def finish(*processes):
    try:
        return [json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_devices_give_the_results_of_one(tmp_path):
    (found,) = finish(start(tmp_path))
    one, two = found["evaluation"]
    assert one == two and one["examples"] == 41 and 0 < one["worst_case"]["top1"]["value"] < 1
    assert sorted(start for start, _ in found["places"]) == [0, 16, 32]
    assert {place for _, place in found["places"]} == {"CPU:0", "CPU:1"}


def test_two_devices_train_and_attack_files_as_one_does(tmp_path, vgg_file):
    (found,) = finish(start(tmp_path, vgg_file))
    np.testing.assert_allclose(*found["generator"], atol=1e-3)
    np.testing.assert_allclose(*found["hardening"], atol=1e-4, rtol=1e-4, equal_nan=False)
    assert found["bulk"][0] == found["bulk"][1]


def test_two_workers_give_the_results_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    workers = finish(*(start(tmp_path, TF_CONFIG=config, no_proxy="127.0.0.1") for config in configs))
    assert [[start for start, _ in found["places"]] for found in workers] == [[0, 32], [16]]
    for found in workers:
        assert found["evaluation"][0] == found["evaluation"][1]
    alone, together = next(tmp_path.glob("*-one")), tmp_path / "evaluation-many"
    saved = [{path.name: path.read_bytes() for path in (out / "examples").iterdir()} for out in (alone, together)]
    assert saved[0] == saved[1]
