import pytest
import torch
from torch import nn

import opquant
from benchmarks.aarch64 import emulator, toolchain
from opquant.analysis.metrics import sqnr

needs_toolchain = pytest.mark.skipif(
    not any(toolchain.cache_folder().glob("runner-*/.ready")),
    reason="python -m benchmarks.aarch64 sets up the emulator",
)


def test_a_missing_installer_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(toolchain.EmulatorError, match="conda-forge"):
        toolchain.set_up()


@pytest.mark.long
@needs_toolchain
@pytest.mark.parametrize("scheme", ["8a8w", "8a8w_dynamic"])
def test_one_call_is_counted_on_dot_product_kernels(scheme):
    tokens, width = 32, 64
    model = nn.Sequential(nn.Embedding(50, width), nn.LayerNorm(width), nn.Linear(width, width)).eval()
    data = [torch.randint(50, (1, tokens)) for _ in range(8)]
    program = opquant.quantize(model, data, target="xnnpack", scheme=scheme, effort="low").lower()
    run = emulator.run(program.buffer, [data[0]])
    assert run.dot_products == tokens * width * width // 16  # one SDOT does 16 multiplications
    assert run.instructions == emulator.run(program.buffer, [data[0]]).instructions
    assert sqnr(program.run(data[0]), run.outputs[0]) > 60
    with pytest.raises(toolchain.EmulatorError, match="failed on aarch64"):
        emulator.run(program.buffer, [data[0].float()])
