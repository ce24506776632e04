import numpy as np
import pytest

from bbstan.numerics.rowwise import multiply_rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(5))
def test_product_is_bitwise_identical_for_any_slice(dtype, seed):
    rng = np.random.default_rng(seed)
    width, columns, first = rng.integers(1, [3000, 100, 60])
    rows, matrix = rng.normal(size=(70, width)).astype(dtype), rng.normal(size=(width, columns)).astype(dtype)
    full_product = multiply_rows(rows, matrix, tile=16)
    np.testing.assert_allclose(full_product, rows @ matrix, atol=1e-3)
    np.testing.assert_array_equal(
        multiply_rows(rows[first:], matrix, tile=16, first=first), full_product[first:]
    )
