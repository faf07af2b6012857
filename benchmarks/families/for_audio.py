"""The families of `transformers` that read or make sound."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.families.configurations import answer, normal, part, partly, shrunk, whole, words
from benchmarks.families.family import Called, Family

_SEANET = {"num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 16}
_VITS = {
    "flow_size": 16,
    "ffn_dim": 64,
    "upsample_initial_channel": 32,
    "upsample_rates": [4, 4],
    "upsample_kernel_sizes": [8, 8],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1, 3]],
    "prior_encoder_num_flows": 2,
    "prior_encoder_num_wavenet_layers": 2,
}
_DAC = {"encoder_hidden_size": 8, "decoder_hidden_size": 32, "downsampling_ratios": [2, 4], "n_codebooks": 2}
_MIMI = _SEANET | {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "upsample_groups": 32}


def _speech(name: str, **changes: Any) -> Family:
    return whole("Speech recognition", name, "logits", normal("input_values", 400), **changes)


def _vits_waveform(model: Any, latents: Tensor) -> Tensor:
    return model.decoder(model.flow(latents, torch.ones_like(latents[:, :1]), reverse=True))


def _vits_text(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    mask = inputs["attention_mask"]
    encoded = model.text_encoder(inputs["input_ids"], mask[..., None].float(), mask)
    return encoded.prior_means, encoded.prior_log_variances


FAMILIES = {
    "hubert": _speech("HubertForCTC"),
    "wavlm": _speech("WavLMForCTC"),
    "data2vec_audio": _speech("Data2VecAudioForCTC", num_conv_pos_embeddings=2),
    "sew": _speech("SEWForCTC"),
    "wav2vec2_bert": whole(
        "Speech recognition",
        "Wav2Vec2BertForCTC",
        "logits",
        normal("input_features", 24, 16),
        feature_projection_input_dim=16,
        conv_depthwise_kernel_size=7,
    ),
    "moonshine": whole(
        "Speech recognition",
        "MoonshineForConditionalGeneration",
        "logits",
        normal("input_values", 4000),
        answer,
        **{
            f"{side}_num_{what}": count
            for side in ("encoder", "decoder")
            for what, count in (("hidden_layers", 1), ("attention_heads", 2), ("key_value_heads", 2))
        },
    ),
    "parakeet": whole(
        "Speech recognition",
        "ParakeetForCTC",
        "logits",
        normal("input_features", 64, 16),
        lambda: {"attention_mask": (torch.arange(64) < torch.randint(40, 65, ())).long()[None]},
        encoder_config=part("parakeet_encoder", num_mel_bins=16, subsampling_conv_channels=16),
    ),
    "speech_to_text": whole(
        "Speech recognition",
        "Speech2TextForConditionalGeneration",
        "logits",
        normal("input_features", 48, 16),
        answer,
        input_feat_per_channel=16,
        conv_channels=32,
    ),
    "x_vector": whole(
        "Audio embedding",
        "UniSpeechSatForXVector",
        "embeddings",
        normal("input_values", 400),
        tdnn_dim=[32, 32],
        tdnn_kernel=[5, 3],
        tdnn_dilation=[1, 2],
        xvector_output_dim=32,
    ),
    "ast": whole(
        "Audio embedding", "ASTModel", "pooler_output", normal("input_values", 48, 32), max_length=48, num_mel_bins=32
    ),
    "vits_text": Family("Speech synthesis", lambda: Called(shrunk("VitsModel", _VITS), _vits_text), lambda: (words(),)),
    "vits_waveform": partly("Speech synthesis", "VitsModel", _vits_waveform, (1, 16, 12), **_VITS),
    "univnet": partly(
        "Speech synthesis",
        "UnivNetModel",
        lambda model, mel, start: model(input_features=mel, noise_sequence=start).waveforms,
        (1, 8, 16),
        (1, 8, 8),
        model_in_channels=8,
        model_hidden_channels=8,
        num_mel_bins=16,
        resblock_kernel_sizes=[3],
        resblock_stride_sizes=[4],
        resblock_dilation_sizes=[[1, 3]],
        kernel_predictor_num_blocks=1,
        kernel_predictor_hidden_channels=8,
    ),
    "encodec_encoder": partly(
        "Audio codec",
        "EncodecModel",
        lambda model, sound: model.encoder(sound),
        (1, 1, 50),
        **_SEANET,
        hidden_size=16,
        num_lstm_layers=1,
    ),
    "dac_encoder": partly("Audio codec", "DacModel", lambda model, sound: model.encoder(sound), (1, 1, 128), **_DAC),
    "dac_decoder": partly(
        "Audio codec", "DacModel", lambda model, latents: model.decoder(latents), (1, 32, 16), **_DAC
    ),
    "mimi": Family(
        "Audio codec",
        lambda: Called(
            shrunk("MimiModel", _MIMI | {"num_quantizers": 2}), lambda model, codes: model.decode(codes).audio_values
        ),
        lambda: (torch.randint(16, (1, 2, 6)),),
    ),
}
