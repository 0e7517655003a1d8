"""From flags to a checked run, and all that a user sees. It joins data/, model/ and kernels/.

run.py       what the loop works on: a step's batch, validation, checkpoints
flags.py     every flag; plan.py completes them, models.py makes a model's Config of them
start.py     set-up, with every check that can come before long work
commands.py  `main` and the subcommands, with samples.py, scores.py and compare.py
folder.py    a run's folder and logs; saving.py has its checkpoints, plots.py its picture
progress.py  the terminal and signals; ranks.py the processes of one run
"""
# ruff: noqa: I001

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "cli":  # in a clone
    import formula
    from data import dataset, hellaswag, loader, prepare, records, shards, tokenizer
    from errors import Mistake
    from kernels import Backend, gpu_count, open_backend
    from kernels.runtime import collective
    from model.formats import checkpoint, files, huggingface, llmc, load
    from model import decoder, gpt2, optimizer, parameters, sampling
    from model.config import Config
    from model.step import Trainer, training_bytes
else:  # installed, as llmcupy.cli
    from .. import formula
    from ..data import dataset, hellaswag, loader, prepare, records, shards, tokenizer
    from ..errors import Mistake
    from ..kernels import Backend, gpu_count, open_backend
    from ..kernels.runtime import collective
    from ..model.formats import checkpoint, files, huggingface, llmc, load
    from ..model import decoder, gpt2, optimizer, parameters, sampling
    from ..model.config import Config
    from ..model.step import Trainer, training_bytes

__all__ = ["dataset", "hellaswag", "loader", "prepare", "records", "shards", "tokenizer"]
__all__ += ["Backend", "Trainer", "collective", "gpu_count", "open_backend", "training_bytes"]
__all__ += ["checkpoint", "decoder", "files", "gpt2", "huggingface", "llmc", "load"]
__all__ += ["Config", "Mistake", "formula", "optimizer", "parameters", "sampling"]
