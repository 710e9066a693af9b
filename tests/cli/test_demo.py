import re
import subprocess
import sys

from PIL import Image


def test_the_demo_changes_every_prediction(data, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tfadv", "demo"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    pairs = re.findall(r"Inception-v3: (.*) \(.*-> (.*) \(", result.stdout)
    assert len(pairs) == 3 and pairs[1][0] in ("espresso", "cup") and all(before != after for before, after in pairs)
    assert Image.open(tmp_path / "demo/demo.png").width > 900
