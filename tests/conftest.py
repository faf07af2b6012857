import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # pytest runs one worker per core


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
