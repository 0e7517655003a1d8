"""Importing this file makes a clone importable as `llmcupy`, whatever its folder is called."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if "llmcupy" not in sys.modules:
    spec = spec_from_file_location("llmcupy", Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules["llmcupy"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["llmcupy"])
