"""Hugging Face's models, unmodified, train on two ranks as plain fp32 PyTorch does in one process, and reload.

Here they are tiny and built from configs. `make test-pretrained` runs the same job on the pretrained ones.
"""

import pytest
from fine_tuning import PRECISIONS, fine_tune


def in_fp32_and_16_bits(name, path):
    for precision in ("fp32", PRECISIONS[name]):
        fine_tune(name, precision, path / precision)


@pytest.mark.parametrize("name", PRECISIONS)
@pytest.mark.sampled(3)
def test_a_model_tracks_plain_fp32_and_reloads(ranks, tmp_path, name):
    ranks.run(2, in_fp32_and_16_bits, name, tmp_path, timeout=120)
