"""What several test files share. No test file imports another."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent

pytest.register_assert_rewrite(*(f"{__name__}.{path.stem}" for path in HERE.glob("[!_]*.py")))
