import numpy as np
import pytest

import tfadv
from tests.zoo.record_originals import CLASSIFIERS, RECORD, photo


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_logits_equal_timms(name, data):
    model = tfadv.zoo.load(name)
    np.testing.assert_allclose(model.predict_on_batch(photo(CLASSIFIERS[name][1])), np.load(RECORD)[name], atol=1e-3)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="inception_v3"):
        tfadv.zoo.load("inception")
