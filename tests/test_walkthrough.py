import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_its_dumps_are_current():
    command = [sys.executable, "-X", "utf8", ROOT / "tools/generate_walkthrough.py"]
    printed = subprocess.check_output(command, encoding="utf-8")
    assert (ROOT / "docs/walkthrough.md").read_text("utf-8") == printed
