"""What a backend needs to run `opquant.llm`: the interface, a default that fits any lowering, and their parts.

Nothing here imports transformers.
"""

from opquant.language.backend import FloatCache, LanguageBackend, QuantizedDecoder, SavedDecoder, Session, Sessions
from opquant.language.decoder import Attend, Decoder, Layer, Shape, Window, attention, visible
from opquant.language.equalizer import Equalizer
from opquant.language.explicit_cache import CacheJoin, CacheProduct, ExplicitCache, HostCache
from opquant.language.graphs import for_many_steps, unguarded

__all__ = [
    "Attend",
    "CacheJoin",
    "CacheProduct",
    "Decoder",
    "Equalizer",
    "ExplicitCache",
    "FloatCache",
    "HostCache",
    "LanguageBackend",
    "Layer",
    "QuantizedDecoder",
    "SavedDecoder",
    "Session",
    "Sessions",
    "Shape",
    "Window",
    "attention",
    "for_many_steps",
    "unguarded",
    "visible",
]
