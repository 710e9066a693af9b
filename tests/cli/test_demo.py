import re
import subprocess
import sys

from PIL import Image


def test_the_demo_gets_different_wrong_answers_from_an_unseen_model(data, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tfadv", "demo"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    pairs = re.findall(r"Inception-v3: (.*) \(.*-> (.*) \(", result.stdout)
    assert len(pairs) == 3 and pairs[1][0] == "espresso"
    assert len({after for before, after in pairs if before != after}) >= 2
    assert Image.open(tmp_path / "demo/demo.png").width > 900
