import numpy as np
import pytest

import difnb


def test_eliminating_the_leader_raises_value_error():
    accumulator = difnb.ScoreAccumulator(np.arange(3))
    accumulator.add_errors(np.array([[2.0], [1.0], [3.0]]))
    with pytest.raises(ValueError, match="lowest mean error"):
        accumulator.eliminate_classes(np.array([False, True, False]))
    assert accumulator.scores.tolist() == [2, 1, 3]
