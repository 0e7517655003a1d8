"""A run, as a library: it speaks only to the logger `llmcupy`. cli/ is the terminal.

settings.py  the flags. plan.py fills in those left out, and models.py makes a model's Config
start.py     set-up, with every check that can come before long work; record.py has its result
run.py       what the loop in train.py works on
held_out.py  keeps a text's validation as it was, for a run from another run's weights
folder.py    a run's folder and logs; saving.py has its checkpoints
scores.py    losses and HellaSwag; samples.py has text, watch.py --watch, and check.py `check`
ranks.py     the processes of one run
"""

import logging

log = logging.getLogger("llmcupy")
RESULT = logging.INFO + 5  # the level of what was asked for, which goes to standard output


def result(text: str) -> None:
    log.log(RESULT, text)
