"""Where `make llm-references` puts what the tests of language models compare with."""

import os
from pathlib import Path

REFERENCES = Path(
    os.environ.get("PUMICE_TEST_REFERENCES", Path(__file__).parents[2] / ".references")
)
