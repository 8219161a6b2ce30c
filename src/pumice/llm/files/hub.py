"""Models named `hf:owner/name[@revision][/file]`, through Hugging Face's own client and cache."""

import glob
import re
from pathlib import Path
from urllib.parse import unquote

from pumice.core.errors import Error, InputError, MissingFileError, UnsupportedError
from pumice.llm.files.folder import INDEX, ROTATION, TEXTS, WHOLE, shard_names
from pumice.llm.files.gguf import part_names

_NAME = re.compile(r"hf:([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+\.gguf))?")
_OFFLINE = "it is not in the cache, and the hub is offline or cannot be reached"


def download(source: str) -> tuple[Path, str]:
    """The model's file or folder, and the name of its repository."""
    match = _NAME.fullmatch(source)
    if match is None:
        raise InputError(f"{source!r} must have the form hf:owner/name[@revision][/file.gguf]")
    repository, revision = match[1], match[2] and unquote(match[2])
    try:
        from huggingface_hub.errors import LocalEntryNotFoundError
    except ImportError:
        raise UnsupportedError("hf: models need `pip install 'pumice[llm]'`") from None
    try:
        return _download(repository, revision, match[3]), repository
    except Error:
        raise
    except Exception as error:  # the hub's client raises those of several libraries
        reason = str(error)
        if isinstance(error, LocalEntryNotFoundError):
            reason = f"{_OFFLINE} ({error.__cause__})" if error.__cause__ else _OFFLINE
        reason = " ".join(reason.split())
        raise MissingFileError(f"cannot download {source!r}: {reason}") from error


def _download(repository: str, revision: str | None, file: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*names: str) -> Path:
        patterns = list(map(glob.escape, names))
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))

    if file is None:
        # The client answers from its cache when offline, which a listing would not.
        folder = fetch(*TEXTS, ROTATION, WHOLE, INDEX)
        if (folder / WHOLE).exists():
            return folder
        if (folder / INDEX).exists():
            return fetch(*shard_names(folder))
        file = _only_gguf(repository, revision, folder)
    path = fetch(*part_names(file)) / file
    if not path.exists():
        raise MissingFileError(f"hf:{repository} has no file {file!r}, or it is not in the cache")
    return path


def _only_gguf(repository: str, revision: str | None, cached: Path) -> str:
    from huggingface_hub import list_repo_files

    try:
        names = list_repo_files(repository, revision=revision)
    except Exception:  # the repository has just been found, so that was in the cache
        names = [path.relative_to(cached).as_posix() for path in cached.rglob("*.gguf")]
        if not names:
            raise MissingFileError(f"cannot download 'hf:{repository}': {_OFFLINE}") from None
    # An mmproj file is a vision tower, and no model by itself.
    models = sorted({part_names(x)[0] for x in names if x.endswith(".gguf") and "mmproj" not in x})
    if not models:
        raise MissingFileError(f"hf:{repository} has neither safetensors nor GGUF files")
    if len(models) > 1:
        raise InputError(
            f"hf:{repository} has several GGUF files, so add one to its name: {', '.join(models)}"
        )
    return models[0]
