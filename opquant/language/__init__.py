"""What a backend needs to run `opquant.llm`: the interface, a default that fits any lowering, and their parts.

Nothing here imports transformers.
"""

from opquant.language import mixing
from opquant.language.backend import (
    FloatCache,
    LanguageBackend,
    LoweredDecoder,
    QuantizedDecoder,
    Runner,
    SavedDecoder,
    Session,
    Sessions,
)
from opquant.language.decoder import Decoder, Heads, Host, ImageMerge, Layer, Mixer, Source, Survey, Window
from opquant.language.equalizer import Equalizer
from opquant.language.explicit_cache import ENCODER, ExplicitCache
from opquant.language.explicit_decoder import CacheJoin, CacheProduct
from opquant.language.graphs import (
    calls_within,
    dependents,
    encoded,
    for_many_steps,
    named_inputs,
    new_input,
    set_ports,
    unguarded,
)
from opquant.language.host_cache import HostCache
from opquant.language.shape import Attention, Encoder, Images, Interface, Shape, State, Tokens
from opquant.language.windows import inputs_of

__all__ = [
    "ENCODER",
    "Attention",
    "CacheJoin",
    "CacheProduct",
    "Decoder",
    "Encoder",
    "Equalizer",
    "ExplicitCache",
    "FloatCache",
    "Heads",
    "Host",
    "HostCache",
    "ImageMerge",
    "Images",
    "Interface",
    "LanguageBackend",
    "Layer",
    "LoweredDecoder",
    "Mixer",
    "QuantizedDecoder",
    "Runner",
    "SavedDecoder",
    "Session",
    "Sessions",
    "Shape",
    "Source",
    "State",
    "Survey",
    "Tokens",
    "Window",
    "calls_within",
    "dependents",
    "encoded",
    "for_many_steps",
    "inputs_of",
    "mixing",
    "named_inputs",
    "new_input",
    "set_ports",
    "unguarded",
]
