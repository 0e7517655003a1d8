"""Text from a model, for training, `sample` and the API. With no tokenizer, it is token ids."""

import codecs
from collections.abc import Iterator

from llmcupy import Mistake
from llmcupy.data import tokenizer
from llmcupy.data.tokenizer import Tokenizer
from llmcupy.model.decoder import Decoder
from llmcupy.model.model import Model
from llmcupy.model.sampling import Sampler
from llmcupy.run import log
from llmcupy.run.settings import Settings


def known_tokenizer(description: tokenizer.Description | None) -> Tokenizer | None:
    return tokenizer.load_tokenizer(description) if description and description["name"] else None


def encode_prompt(prompt: str, words: Tokenizer | None) -> list[int]:
    if words:
        return words.encode(prompt) or [words.start]
    if not all(word.isdecimal() for word in prompt.split()):
        cure = "give --prompt token ids, or name one with --tokenizer"
        raise Mistake(f"this model has no known tokenizer: {cure}")
    return [int(word) for word in prompt.split()] or [0]


class Samples:
    """Continuations of --prompt, or of the tokens `ids`."""

    def __init__(
        self, s: Settings, model: Model, words: Tokenizer | None, ids: list[int] | None = None
    ) -> None:
        self.settings = s
        self.words = words
        self.prompt = ids or encode_prompt(s.prompt, words)
        if len(self.prompt) > s.seq:
            seen = f"the last {s.seq:,} of the prompt's {len(self.prompt):,} tokens"
            log.warning(f"the model sees only {seen}; -t sets that number")
        self.end = words.end_of_text if words and s.stop_at_end else None
        if s.stop_at_end and self.end is None:
            log.warning("--stop-at-end 1 does nothing, as no token is known to end a document")

        vocab = model.config.vocab
        if words:  # any further tokens have no spelling
            vocab = min(vocab, words.vocab)
        self.sampler = Sampler(vocab, s.seed, s.sample_temperature, s.top_k, s.top_p)
        self.decoder = Decoder(model, min(s.seq, len(self.prompt) + s.sample_tokens))

    def tokens(self) -> Iterator[int]:
        """One more sample."""
        count = self.settings.sample_tokens
        return self.sampler.generate(self.decoder, self.prompt, count, self.end)

    def text(self) -> Iterator[str]:
        """All of --samples, token by token. A character comes once all its bytes have."""
        for index in range(self.settings.samples):
            yield ("\n---\n" if index else "") + self.settings.prompt
            characters = codecs.getincrementaldecoder("utf-8")("ignore")
            for token in self.tokens():
                yield characters.decode(self.words.pieces[token]) if self.words else f" {token}"
