import pytest

from tests.faults.effort import SEED


@pytest.fixture(autouse=True)
def say_the_seed():
    print(f"TRANSCRIPT_SEED={SEED}")
