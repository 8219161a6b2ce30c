import fnmatch
import shutil
import sys

import huggingface_hub
import pytest

from pumice.core.errors import InputError, MissingFileError, UnsupportedError
from pumice.llm.files.opening import open_checkpoint
from tests.llm.files.samples import assert_tiny, reference, tiny_folder, tiny_gguf, tiny_parts


class Hub:
    """One repository, in the place of the client's two calls."""

    def __init__(self, folder):
        self.remote, self.cache, self.revisions = folder / "remote", folder / "cache", set()
        self.remote.mkdir()

    def list_repo_files(self, repository, revision):
        assert repository == "owner/name"
        self.revisions.add(revision)
        return files(self.remote)

    def snapshot_download(self, repository, revision, allow_patterns):
        for name in self.list_repo_files(repository, revision):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.remote / name, self.cache / name)
        return str(self.cache)


def files(folder):
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ("list_repo_files", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The real client, offline, and the place where its cache would have owner/name."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path / "models--owner--name/snapshots" / ("0" * 40)


def test_only_what_is_needed_is_fetched(hub):
    shutil.copytree(reference("llama") / "hf", hub.remote, dirs_exist_ok=True)
    needed = files(hub.remote)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "a.gguf"):
        (hub.remote / name).touch()
    assert open_checkpoint("hf:owner/name@refs%2Fpr%2F1").name == "owner/name"
    assert files(hub.cache) == needed and hub.revisions == {"refs/pr/1"}


def test_gguf_files(hub):
    with pytest.raises(MissingFileError, match="neither"):
        open_checkpoint("hf:owner/name")
    (hub.remote / "q8").mkdir()
    (hub.remote / "mmproj.gguf").touch()
    parts = [f"q8/{path.name}" for path in tiny_parts(hub.remote / "q8")]
    assert_tiny(open_checkpoint("hf:owner/name"))
    assert files(hub.cache) == parts
    tiny_gguf(hub.remote)
    with pytest.raises(InputError, match=rf"several.*: {parts[0]}, tiny\.gguf$"):
        open_checkpoint("hf:owner/name")
    assert_tiny(open_checkpoint("hf:owner/name@v2/tiny.gguf"))
    with pytest.raises(MissingFileError, match=r"no file 'other\.gguf'"):
        open_checkpoint("hf:owner/name/other.gguf")


@pytest.mark.parametrize(
    ("write", "file"), [(tiny_folder, ""), (tiny_gguf, ""), (tiny_gguf, "/tiny.gguf")]
)
def test_offline(snapshot, write, file):
    with pytest.raises(MissingFileError, match="not in the cache, and the hub is offline"):
        open_checkpoint(f"hf:owner/name{file}")
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    write(snapshot)
    assert_tiny(open_checkpoint(f"hf:owner/name{file}"))


@pytest.mark.parametrize("name", ["hf:", "hf:name", "hf:owner/name@", "hf:owner/name/model.onnx"])
def test_malformed_names(name):
    with pytest.raises(InputError, match="must have the form"):
        open_checkpoint(name)


def test_the_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", None)
    with pytest.raises(UnsupportedError, match=r"pip install 'pumice\[llm\]'"):
        open_checkpoint("hf:owner/name")
