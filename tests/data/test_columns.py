"""A CSV whose rows are the examples."""

import pytest
import tensorflow as tf

from tfadv.data import read_columns


@pytest.mark.parametrize("cells", [["12345", ""], ["1.50", "2"], ["TRUE", "false"], ["1-5", "2", "3"]])
def test_a_text_input_gets_its_cells_as_they_are_written(tmp_path, cells):
    (path := tmp_path / "rows.csv").write_text("Code,label\n" + "".join(f"{cell},1\n" for cell in cells))
    columns, _ = read_columns(path, inputs={"code": tf.TensorSpec([None, 1], tf.string)})
    assert columns["Code"].tolist() == cells


def test_a_point_beside_decimal_commas_is_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_text("amount;visits;label\n2,5;12;0\n7,25;1.500;1\n")
    with pytest.raises(ValueError, match=r"line 3: the point in '1\.500' in visits"):
        read_columns(path)
