import numpy as np
import pytest

from tophub_server.autotvm.winograd import transforms


@pytest.mark.parametrize(("tile", "kernel"), [(2, 3), (4, 3), (6, 3), (2, 5), (4, 5), (4, 7)])
def test_the_transforms_compute_a_correlation(tile, kernel):
    rng = np.random.default_rng(0)
    data, weights = rng.normal(size=tile + kernel - 1), rng.normal(size=kernel)
    matrices = transforms(tile, kernel)
    result = matrices.output @ ((matrices.kernel @ weights) * (matrices.data @ data))
    np.testing.assert_allclose(result, np.correlate(data, weights), atol=1e-9)


def test_a_size_without_enough_points_is_refused():
    with pytest.raises(ValueError, match="points"):
        transforms(8, 7)
