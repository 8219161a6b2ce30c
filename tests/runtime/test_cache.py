import errno
import os
import resource
import subprocess
import sys
import time
from unittest import mock

import pytest

from pumice.runtime import cache

BLOCK, DAY = 4096, 86400


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def shrink(monkeypatch, blocks, between_trims=1):
    monkeypatch.setattr(cache, "_TRIMMED_BYTES", blocks * BLOCK)
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_TRIMS", between_trims * BLOCK)


def aged(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2, follow_symlinks=False)
    return path


def stored(folder, key, days=0):
    cache.write(folder, key, b"contents")
    (path,) = cache.root().glob(f"{folder}/{cache.digest(key)}*")
    return aged(path, days)


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "another entry": lambda path: stored("kernels", b"another").replace(path),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a broken link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_mended(damage):
    path = stored("kernels", b"key")
    assert (cache.read("kernels", b"key"), cache.read("kernels", b"other")) == (b"contents", None)
    DAMAGE[damage](path)
    assert cache.read("kernels", b"key") is None
    cache.write("kernels", b"key", b"anew")
    assert cache.read("kernels", b"key") == b"anew"


def test_a_file_in_the_place_of_the_cache_is_only_a_miss(root, monkeypatch):
    shrink(monkeypatch, 0)
    root.write_text("mine")
    cache.write("kernels", b"key", b"contents")
    assert cache.read("kernels", b"key") is None and root.read_text() == "mine"


def test_a_read_only_cache_is_still_read(monkeypatch):
    stored("kernels", b"key", days=3)
    shrink(monkeypatch, 0)
    refuse = mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    # Permissions would not stop root.
    with mock.patch.multiple(os, open=refuse, utime=refuse, unlink=refuse):
        cache.write("kernels", b"new", b"contents")
        assert (cache.read("kernels", b"key"), cache.read("kernels", b"new")) == (b"contents", None)


def test_a_write_that_finds_no_room_leaves_the_older_entry_and_no_draft(root):
    path, limits = stored("tuning", b"key"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK, limits[1]))
    try:
        cache.write("tuning", b"key", bytes(9 * BLOCK))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.read("tuning", b"key") == b"contents" and list(root.glob("*/*")) == [path]


def test_the_least_recently_used_go_first_and_tuning_results_last(root, monkeypatch):
    tuned, read = stored("tuning", b"tuned", days=90), stored("kernels", b"read", days=30)
    stored("pipelines", b"older", days=20)
    newer = stored("kernels", b"newer", days=10)
    cache.read("kernels", b"read")
    shrink(monkeypatch, 4)
    latest = stored("kernels", b"latest")
    assert set(root.glob("*/*")) == {tuned, read, newer, latest}
    shrink(monkeypatch, 1)
    cache.write("kernels", b"last", b"contents")
    assert set(root.glob("*/*")) == {tuned}


def test_the_size_is_bounded_with_few_scans(root, monkeypatch):
    shrink(monkeypatch, 100, between_trims=20)
    with mock.patch.object(cache, "entries", wraps=cache.entries) as scans:
        for number in range(1000):
            cache.write("kernels", b"%d" % number, b"contents")
    assert scans.call_count < 100 * len(cache.FOLDERS)
    assert 100 <= len(list(root.glob("*/*"))) < 200


def test_abandoned_drafts_are_swept_and_those_being_written_stay(root, monkeypatch):
    with mock.patch("os.replace"), mock.patch("pathlib.Path.unlink"):  # as if killed
        stored("kernels", b"abandoned", days=1)
        fresh = stored("kernels", b"fresh")
    shrink(monkeypatch, 100)
    entry = stored("kernels", b"key")
    assert set(root.glob("*/*")) == {fresh, entry}


def test_trimming_leaves_other_files_and_follows_no_link(root, tmp_path, monkeypatch):
    name, outside = stored("kernels", b"key").name, tmp_path / "outside"
    for path in (
        outside / name,
        root / name,
        root / "backup" / name,
        root / "kernels" / "notes.pumice",
        root / "kernels" / "notes.draft",
        root / "kernels" / cache.digest(b"a user's blob"),
        root / "tuning" / name / name,
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        aged(path, days=9)
    (root / "pipelines").symlink_to(outside)
    (root / "kernels" / f"{cache.digest(b'link')}.pumice").symlink_to(outside / name)
    theirs = set(tmp_path.rglob("*")) - {root / "kernels" / name}
    shrink(monkeypatch, 0)
    cache.write("pipelines", b"key", b"contents")
    assert set(tmp_path.rglob("*")) == theirs and (outside / name).read_text() == "mine"


def test_the_folder_may_be_a_link_or_start_with_a_tilde(root, tmp_path, monkeypatch):
    root.mkdir(), (tmp_path / "link").symlink_to(root)
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.setenv("PUMICE_CACHE_DIR", "~/link")
    assert stored("kernels", b"key").parent == root / "kernels"


def test_eight_processes_write_read_and_trim_at_once(root):
    script = """if True:
        import sys
        from pumice.runtime import cache
        cache._TRIMMED_BYTES, cache._BYTES_BETWEEN_TRIMS = 200_000, 100_000
        print(flush=True), sys.stdin.read()
        hits = 0
        for number in range(200):
            key = b"%d" % (number % 20)
            cache.write("kernels", key, key * 9000 + sys.argv[1].encode())
            if found := cache.read("kernels", key):
                assert found[:-1] == key * 9000
                hits += 1
        assert hits
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", script, n], **pipes) for n in "01234567"]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.close()
    assert [child.wait() for child in children] == [0] * 8
    assert {path.suffix for path in root.glob("*/*")} == {".pumice"}
