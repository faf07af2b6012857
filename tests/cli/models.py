"""Tiny pretrained models in folders, with data for each."""

import json

import numpy
import safetensors.torch
import soundfile
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["a", "good", "bad", "film", "the", "is", "of", "where", "river", "bridge", "old", "over"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
RATE = 16_000


def tokenizer(**settings):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}, **settings)


def bare_tokenizer():
    """It has no special token at all."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def bert_config(**more):
    return transformers.BertConfig(vocab_size=17, max_position_embeddings=32, initializer_range=0.3, **SIZES, **more)


def llama_config():
    sizes = SIZES | {"hidden_size": 32, "initializer_range": 0.2}
    return transformers.LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=None, **sizes)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def reranker(folder):
    torch.manual_seed(0)
    return saved(folder, transformers.BertForSequenceClassification(bert_config(num_labels=1)), tokenizer())


def embedder(folder, pooling, *others, pads="right"):
    """As all-mpnet-base-v2 does, its config names a class of which only the encoder was saved."""
    torch.manual_seed(0)
    saved(folder, transformers.BertModel(bert_config(), add_pooling_layer=False), tokenizer(padding_side=pads))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, weights) in enumerate([("Pooling", pooling, None), *others], 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (own := folder / listed[-1]["path"]).mkdir()
            (own / "config.json").write_text(json.dumps(config))
        if weights:
            safetensors.torch.save_file(weights, own / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def two_towers(folder, family):
    torch.manual_seed(0)
    text = SIZES | {"vocab_size": 17, "max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 3}
    vision = SIZES | {"image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text | {"pad_token_id": 0}, vision_config=vision)
    square = {"height": 32, "width": 32}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": square} if family == "CLIP" else {"size": square}
    images = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    return saved(folder, getattr(transformers, f"{family}Model")(config), images, tokenizer())


def wav2vec2(folder):
    torch.manual_seed(0)
    convs = {"conv_dim": (8, 8), "conv_stride": (10, 10), "conv_kernel": (10, 10), "num_conv_pos_embeddings": 4}
    head = {"id2label": {0: "yes", 1: "no", 2: "stop"}, "classifier_proj_size": 8}
    config = transformers.Wav2Vec2Config(**SIZES, **convs, **head, num_conv_pos_embedding_groups=2)
    return saved(
        folder, transformers.Wav2Vec2ForSequenceClassification(config), transformers.Wav2Vec2FeatureExtractor()
    )


def whisper(folder):
    torch.manual_seed(0)
    own = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in own.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(vocab_size=8, d_model=16, max_source_positions=50, **halves, **tokens)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return saved(folder, transformers.WhisperForConditionalGeneration(config), extractor)


def classifier(folder, **overlay):
    torch.manual_seed(0)
    small = {"input_size": (3, 32, 32), "mean": (0.2, 0.4, 0.6), "std": (0.5, 0.5, 0.25), "crop_pct": 0.875}
    model = timm.create_model("test_convnext", num_classes=3, pretrained_cfg_overlay=small | overlay)
    save_for_hf(model, folder, model_config={"label_names": ["cat", "dog", "fox"]}, safe_serialization=True)
    return folder


def write_data(home):
    """Write `photos`, `clips`, `lines.txt` and `pairs.txt`."""
    random = numpy.random.default_rng(0)
    for name in ("photos", "clips"):
        (home / name).mkdir()
    for index in range(6):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), "uint8")).resize((48, 40)).save(home / f"photos/{index}.png")
        tone = numpy.sin(numpy.arange(3000 + 500 * index) * (index + 1) / 20) / 2
        soundfile.write(home / f"clips/{index}.wav", tone, 8000)
    lines = [" ".join(random.choice(WORDS, random.integers(2, 7))) for _ in range(24)]
    (home / "lines.txt").write_text("\n".join(lines))
    (home / "pairs.txt").write_text("\n".join(map("\t".join, zip(lines, reversed(lines), strict=True))))
