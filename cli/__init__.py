"""The terminal over run/: flags, subcommands, progress and signals, tables and plots."""
# ruff: noqa: F401, I001
# mypy: implicit-reexport

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "cli":  # in a clone
    import compat
    from data import prepare, tokenizer
    from errors import Mistake
    from model import gpt2
    from model.formats import huggingface, llmc, load
    from run import check, folder, models, plan, ranks, run, samples, scores, session, settings
    from run import length, start
else:  # installed, as llmcupy.cli
    from .. import compat
    from ..data import prepare, tokenizer
    from ..errors import Mistake
    from ..model import gpt2
    from ..model.formats import huggingface, llmc, load
    from ..run import check, folder, models, plan, ranks, run, samples, scores, session, settings
    from ..run import length, start

compat.serve(__name__)
