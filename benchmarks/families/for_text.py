"""The families of `transformers` that read text."""

from typing import Any

from benchmarks.families.configurations import answer, whole, words
from benchmarks.families.family import Family


def _embedder(name: str, **changes: Any) -> Family:
    return whole("Text embedding", name, "last_hidden_state", words, **changes)


FAMILIES = {
    "bert": _embedder("BertModel"),
    "distilbert": _embedder("DistilBertModel", dim=32, hidden_dim=64, n_layers=1, n_heads=2),
    "roberta": _embedder("RobertaModel"),
    "albert": _embedder("AlbertModel"),
    "deberta_v2": _embedder("DebertaV2Model", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "mobilebert": _embedder("MobileBertModel", embedding_size=16, intra_bottleneck_size=16, num_feedforward_networks=2),
    "squeezebert": _embedder("SqueezeBertModel"),
    "convbert": _embedder("ConvBertModel", num_attention_heads=4),
    "roformer": _embedder("RoFormerModel"),
    "nomic_bert": _embedder("NomicBertModel"),
    "qwen3": _embedder("Qwen3Model", num_key_value_heads=1),
    "gemma3": _embedder(
        "Gemma3TextModel", use_bidirectional_attention=True, sliding_window=8, query_pre_attn_scalar=16
    ),
    "bart": whole("Translation", "BartForConditionalGeneration", "logits", words, answer),
    "m2m_100": whole("Translation", "M2M100ForConditionalGeneration", "logits", words, answer),
    "umt5": whole("Translation", "UMT5ForConditionalGeneration", "logits", words, answer, d_kv=16, num_heads=2),
}
