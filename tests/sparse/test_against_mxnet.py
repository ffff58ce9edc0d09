import numpy as np
import pytest

import ophost
import sparse_cases
from ophost import nd


@pytest.mark.filterwarnings("ignore::ophost.StorageFallbackWarning")
def test_values_storage_types_and_stored_rows_are_those_of_mxnet():
    theirs, ours = nd.load(sparse_cases.RECORD), sparse_cases.results(ophost)

    def kinds(results):
        return {name: (x.stype, x.dtype, x.shape) for name, x in results.items()}

    assert kinds(ours) == kinds(theirs)
    for name, found in ours.items():
        np.testing.assert_allclose(
            found.asnumpy(), theirs[name].asnumpy(), 1e-5, 1e-7, err_msg=name
        )
        if found.stype == "row_sparse":  # they decide what a lazy update changes
            assert found.indices.asnumpy().tolist() == theirs[name].indices.asnumpy().tolist(), name


def test_mxnets_file_is_written_back_byte_for_byte(tmp_path):
    original = sparse_cases.RECORD.parents[1] / "files" / "written_by_mxnet" / "sparse.params"
    nd.save(tmp_path / "again.params", nd.load(original))
    assert (tmp_path / "again.params").read_bytes() == original.read_bytes()
