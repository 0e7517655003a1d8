"""Text from a model, reported as it comes. Without a tokenizer, prompt and sample are token ids."""

from collections.abc import Callable

from . import Mistake, decoder, gpt2, sampling, tokenizer
from .session import REPORT, note, result
from .settings import Settings


def encode_prompt(prompt: str, words: tokenizer.Tokenizer | None) -> list[int]:
    if words:
        return words.encode(prompt) or [words.start]
    if not all(word.isdecimal() for word in prompt.split()):
        cure = "give --prompt token ids, or name one with --tokenizer"
        raise Mistake(f"this model has no known tokenizer: {cure}")
    return [int(word) for word in prompt.split()] or [0]


def sample_printer(
    s: Settings, model: gpt2.GPT2, description: tokenizer.Description | None, optional: bool = False
) -> Callable[[], float]:
    """A function that reports the samples, and returns the last one's tokens/s.

    With `optional`, a tokenizer that cannot be downloaded is done without.
    """
    words = None
    try:
        if description and description["name"]:
            words = tokenizer.load_tokenizer(description)
    except ConnectionError as error:
        if not optional or s.prompt:
            raise
        note(f"warning: sampling token ids in place of text, as {error}")

    prompt = encode_prompt(s.prompt, words)
    if len(prompt) > s.seq:
        seen = f"the last {s.seq:,} of the prompt's {len(prompt):,} tokens"
        note(f"warning: the model sees only {seen}; -t sets that number")
    cached = decoder.Decoder(model, min(s.seq, len(prompt) + s.sample_tokens))
    vocab = words.vocab if words else model.config.vocab
    sampler = sampling.Sampler(vocab, s.seed, s.sample_temperature, s.top_k, s.top_p)
    end = words.end_of_text if words and s.stop_at_end else None
    if s.stop_at_end and end is None:
        note("warning: --stop-at-end 1 does nothing, as no token is known to end a document")

    def spell(token: int) -> bytes:
        return words.pieces[token] if words else b" %d" % token

    def print_sample() -> float:
        for index in range(s.samples):
            if index:
                result("---")
            tokens = sampler.generate(cached, prompt, s.sample_tokens, end)
            tokens_per_s = REPORT.get().sample(s.prompt, tokens, spell)
        return tokens_per_s

    return print_sample
