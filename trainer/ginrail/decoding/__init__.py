"""Generating tokens from a language model, with caches."""

from ginrail.decoding.beams import Beams, beam_search
from ginrail.decoding.decoder import Decoder
from ginrail.decoding.sampling import Completion, Sampler, generate, stream

__all__ = ["Beams", "Completion", "Decoder", "Sampler", "beam_search", "generate", "stream"]
