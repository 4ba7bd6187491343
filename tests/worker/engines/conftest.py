import pytest

from inferq_worker.engines import kernels


@pytest.fixture(scope="module", autouse=True)
def arithmetic():
    """The noise of rounding would hide small faults. The modules that test it override this."""
    with kernels.exactly():
        yield
