"""Buckets that are mounted as folders. The system calls are made to answer as those mounts' source says."""

import errno
import os
from pathlib import Path

import pytest

import portable_ckpt as pc

from support import linux_only
from support.versions import read_version, version

pytestmark = linux_only


def fail(code):
    raise OSError(code, os.strerror(code))


class Mountpoint:
    """Mountpoint for S3, in the folder `bucket`. A write out of order cancels a file's upload."""

    def __init__(self, patch, *, overwrites=True, deletes=True, renames=False):
        self.overwrites, self.deletes, self.renames = overwrites, deletes, renames
        self.before, self.interrupts = {}, ()  # what each path held when it was opened; where Ctrl-C strikes
        self.real = {name: getattr(os, name) for name in ("write", "pwrite", "replace", "unlink")}
        self.real_open = open
        for name in (*self.real, "rename"):
            patch.setattr(os, name, getattr(self, name))
        patch.setattr("builtins.open", self.open)

    def open(self, path, mode="r", *args, **kwargs):
        if "w" in mode and "/bucket/" in str(path):
            self.before[path] = Path(path).read_bytes() if os.path.exists(path) else None
            if self.before[path] is not None and not self.overwrites:
                fail(errno.EPERM)
        return self.real_open(path, mode, *args, **kwargs)

    def write(self, descriptor, data):
        written = self.real["write"](descriptor, data[:1000])
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(self.interrupts):
            raise KeyboardInterrupt
        return written

    def pwrite(self, descriptor, data, position):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if "/bucket/" in path and position != os.fstat(descriptor).st_size:
            old = self.before.get(path)
            if old is None:
                self.real["unlink"](path)
            else:
                Path(path).write_bytes(old)
            fail(errno.EINVAL)
        return self.real["pwrite"](descriptor, data, position)

    def replace(self, old, new):
        if os.path.isdir(old) or not self.renames:
            fail(errno.EPERM if os.path.isdir(old) else errno.ENOSYS)
        if os.path.exists(new) and not self.overwrites:
            fail(errno.EEXIST)
        self.real["replace"](old, new)

    rename = replace

    def unlink(self, path, **options):
        if not self.deletes and "/bucket/" in str(path):
            fail(errno.EPERM)
        self.real["unlink"](path, **options)


def save(number, path):
    pc.save(version(number), path, sharded=not path.endswith(".pt"))


paths = pytest.mark.parametrize("path", ["bucket/x.pt", "bucket/folder"])


@paths
@pytest.mark.parametrize("renames", [False, True], ids=["general bucket", "directory bucket"])
def test_mountpoint(monkeypatch, path, renames):
    Mountpoint(monkeypatch, renames=renames)
    for number in (1, 2):
        save(number, path)
        assert read_version(path) == number
    assert len([each for each in Path("bucket").rglob("*") if each.is_file()]) == (1 if "." in path else 3)


@paths
@pytest.mark.parametrize("renames", [False, True])
def test_a_mount_that_does_not_overwrite_keeps_both(monkeypatch, path, renames):
    with monkeypatch.context() as patch:
        Mountpoint(patch, overwrites=False, deletes=False, renames=renames)
        save(1, path)
        with pytest.raises(OSError, match="allow-overwrite") as caught:
            save(2, path)
    assert read_version(path) == 1
    (kept,) = Path("bucket").rglob("*.unplaced-*")
    assert kept.name in str(caught.value)
    kept.replace(path if "." in path else f"{path}/.metadata")
    assert read_version(path) == 2


def test_a_copy_that_cannot_be_deleted_is_named(monkeypatch):
    Mountpoint(monkeypatch, deletes=False)
    save(1, "bucket/x.pt")
    with pytest.warns(pc.CheckpointWarning, match="unplaced.*allow-delete"):
        save(2, "bucket/x.pt")
    assert read_version("bucket/x.pt") == 2


def test_an_interrupted_upload_leaves_the_old_object(monkeypatch):
    mount = Mountpoint(monkeypatch)
    save(1, "bucket/x.pt")
    mount.interrupts = ("x.pt", "y.pt")
    for path in ("bucket/x.pt", "bucket/y.pt"):
        with pytest.raises(KeyboardInterrupt):
            save(2, path)
    assert read_version("bucket/x.pt") == 1
    assert not os.path.exists("bucket/y.pt")


@paths
def test_gcsfuse_which_renames_no_folder(monkeypatch, path):
    real = os.rename
    monkeypatch.setattr(
        os, "rename", lambda old, new: fail(errno.EMFILE) if os.path.isdir(old) else real(old, new)
    )
    for number in (1, 2):
        save(number, path)
        assert read_version(path) == number
    assert os.listdir("bucket") == [os.path.basename(path)]


@pytest.mark.parametrize("stuck", [".metadata", ".distcp"])
@pytest.mark.parametrize("folders_move", [True, False])
def test_a_folder_that_cannot_be_put_in_place_is_kept(monkeypatch, stuck, folders_move):
    save(1, "ck")
    real = os.replace
    monkeypatch.setattr(
        os,
        "replace",
        lambda old, new: fail(errno.EACCES) if new.endswith(stuck) and "files" in old else real(old, new),
    )
    if not folders_move:
        monkeypatch.setattr(os, "rename", lambda *_: fail(errno.EMFILE))
    with pytest.raises(PermissionError, match="is whole") as caught:
        save(2, "ck")
    assert (read_version("ck"), read_version(str(caught.value).split('"')[1])) == (1, 2)


@pytest.mark.parametrize("takes_effect", [True, False], ids=["its answer is lost", "an outage"])
def test_a_switch_that_fails_badly_loses_neither_checkpoint(monkeypatch, takes_effect):
    def replace(old, new):
        if new.endswith(".metadata") or failed:
            failed.append(takes_effect and real(old, new))
            fail(errno.EIO)
        real(old, new)

    save(1, "ck")
    real, failed = os.replace, []
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError) as caught:
        save(2, "ck")
    if not takes_effect:
        assert read_version("ck") == 1
        real(str(caught.value).split('"')[1] + "/.metadata", "ck/.metadata")
    assert read_version("ck") == 2
