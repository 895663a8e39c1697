from collections.abc import Iterator

import pytest
from shop import TOKEN, Shop


@pytest.fixture(scope="session")
def shop(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Shop]:
    with Shop(tmp_path_factory.mktemp("shop"), TOKEN) as started:
        yield started
