"""Each tiny model at stage 3 on 2, 3 and 4 ranks, of which `make test` runs a sample."""

import pytest
from sharded_models import train


@pytest.mark.parametrize("world", [2, 3, 4])
@pytest.mark.parametrize("name", ["llama", "lora", "experts", "resnet"])
def test_models_train_as_in_one_process(ranks, name, world):
    ranks.run(world, train, name)
