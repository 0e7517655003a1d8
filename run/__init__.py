"""A run as a library. It reads no argv, prints nothing, never exits and handles no signal.

settings.py  every setting, checked; plan.py completes them, models.py makes a model's Config
start.py     set-up, with every check that can come before long work; check.py is a subcommand
run.py       what the loop in train.py works on, and `carry_out`, from settings to a finished run
held_out.py  keeps a text's validation as it was, for a run from another run's weights
session.py   the `Report` that hears of all this, and the freeing of memory at the end
folder.py    a run's folder and logs; saving.py has its checkpoints, watch.py --watch's figures
scores.py    losses and HellaSwag; samples.py has text; length.py the default -t of both
ranks.py     the processes of one run
"""
# ruff: noqa: F401
# mypy: implicit-reexport

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "run":  # in a clone
    import compat
    import formula
    from data import LISTENER, dataset, hellaswag, loader, records, shards, tokenizer
    from errors import Mistake
    from kernels import Backend, Site, gpu_count, open_backend, reference
    from kernels.runtime import collective
    from model import activations, decoder, gpt2, optimizer, parameters, sampling
    from model.config import USUAL, Config
    from model.formats import checkpoint, files, load
    from model.step import Trainer, training_bytes
else:  # installed, as llmcupy.run
    from .. import compat, formula
    from ..data import LISTENER, dataset, hellaswag, loader, records, shards, tokenizer
    from ..errors import Mistake
    from ..kernels import Backend, Site, gpu_count, open_backend, reference
    from ..kernels.runtime import collective
    from ..model import activations, decoder, gpt2, optimizer, parameters, sampling
    from ..model.config import USUAL, Config
    from ..model.formats import checkpoint, files, load
    from ..model.step import Trainer, training_bytes
