import gc
import os
from pathlib import Path

import numpy as np
import pytest

from nbconvert_kit.core.blobs import Blob, contiguous, sealing


def test_writing_to_a_copy_leaves_the_original():
    original = Blob.holding(b"weights")
    copy = Blob.copy_of(original.path)
    copy.path.write_bytes(b"changed")
    assert original.view() == b"weights"


@pytest.mark.parametrize("shape", [(3, 5), (301, 299), (37, 20, 100)])
def test_a_transposed_array_keeps_its_values(shape):
    transposed = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).T
    assert bytes(contiguous(transposed).data) == transposed.tobytes()


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_only_what_outlives_the_outermost_call_is_sealed():
    with sealing():
        with sealing():
            kept, scratch = Blob.holding(b"weights"), Blob(is_scratch=True)
            scratch.path.touch()
        assert kept.path.stat().st_mode & 0o200
    assert not kept.path.stat().st_mode & 0o222
    assert scratch.path.stat().st_mode & 0o200


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="lists open files as Linux does")
def test_a_blob_takes_its_file_and_its_descriptor_along():
    with sealing():
        blob = Blob.holding(b"weights")
    path = blob.path
    del blob
    assert not path.exists()
    assert not any(path.name in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


@pytest.mark.filterwarnings("error")
def test_a_file_that_is_still_mapped_may_stay_as_on_windows(monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    blob = Blob.holding(b"weights")
    view = blob.view()
    monkeypatch.setattr(Path, "unlink", refuse)
    del blob
    gc.collect()
    assert view == b"weights"
