from collections import Counter
from random import Random

import pytest


@pytest.fixture
def rng():
    return Random(0)


@pytest.fixture
def outcomes():
    """A fuzzer whose input is always taken, or never, has tested little."""
    yield (counted := Counter())
    assert counted["taken"] and counted["refused"], counted
