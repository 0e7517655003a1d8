"""From text to tokens, shards and batches.

files.py      which files a name stands for; roles.py tells which of them are for validation
records.py    the documents in a file, whatever its format; see tables.py and json_files.py
copies.py     leaves out the documents that were read before
tokenizer.py  text to ids and back; download.py fetches GPT-2's vocabulary
text.py       documents to tokens, on all cores; prepare.py saves those as shards
shards.py     token files, as one long stream
task.py       arrays of inputs and targets, in place of a text
dataset.py    all of the above, for -i and -j
loader.py     batches for training and validation; hellaswag.py scores that benchmark
"""

import importlib
import logging
from types import ModuleType

from llmcupy import Mistake


class Damaged(Mistake):
    """A file cannot be read, so what it holds is not known."""


def notice(message: str) -> None:
    logging.getLogger("llmcupy").warning(message)


def import_extra(module: str, extra: str, needed_by: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Mistake(f"{needed_by} needs {module}, an extra: pip install '.[{extra}]'") from None
