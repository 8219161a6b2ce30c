"""What a program that is frozen with PyInstaller needs of Pumice. An entry point leads here."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
