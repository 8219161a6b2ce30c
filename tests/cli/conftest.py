import shlex
import sys

import pytest

from pumice import cli


@pytest.fixture
def pumice(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["pumice", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.out + printed.err
        return printed.out + printed.err

    return command
