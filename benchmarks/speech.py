"""Whisper's encoder, and speech for it that the program `espeak-ng` synthesizes."""

import subprocess
import tempfile

import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor, nn

NAME = "openai/whisper-tiny"
FRAMES = 3000  # of 10 ms
RATE = 16_000


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        return self.model(features)[0]


def whisper_encoder(frames: int = FRAMES) -> nn.Module:
    """Return the encoder, cut to so many frames."""
    encoder = transformers.WhisperModel.from_pretrained(NAME).encoder
    encoder.config.max_source_positions = frames // 2
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[: frames // 2].clone())
    return FirstOutput(encoder).eval()


def spoken(texts: list[str], frames: int = FRAMES) -> list[tuple[Tensor, ...]]:
    """Return the encoder's input for each text."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(NAME)

    def features(text: str) -> Tensor:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-w", file.name], input=text.encode(), check=True)
            rate, wave = wavfile.read(file.name)
        resampled = resample_poly(wave / 2**15, RATE, rate)
        return extractor(resampled, sampling_rate=RATE, return_tensors="pt")["input_features"]

    return [(features(text)[..., :frames].contiguous(),) for text in texts]
