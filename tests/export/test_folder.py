"""Saves that meet other saves, loads, kills and full disks."""

import errno
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opquant import QuantizationError
from opquant.core.files import write_atomically
from opquant.export import folder as folders

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the other processes are forked")


def save(folder, number):
    folders.write(folder, number, {"number": torch.tensor(number)})


def save_often(folder, number):
    for _ in range(8):
        save(folder, number)


def number_in(folder):
    document, tensors = folders.read(folder)
    assert document == tensors["number"]
    return document


def forked(function, *args):
    (process := multiprocessing.get_context("fork").Process(target=function, args=args)).start()
    return process


def test_threads_and_processes_save_while_one_loads(tmp_path):
    save(tmp_path, 0)
    processes = [forked(save_often, tmp_path, number) for number in (1, 2)]
    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(save_often, tmp_path, number) for number in (3, 4)]
        while any(each.is_alive() for each in processes) or not all(each.done() for each in threads):
            number_in(tmp_path)
    assert [each.exitcode for each in processes] == [0, 0] and not any(each.exception() for each in threads)
    assert number_in(tmp_path) and len(list(tmp_path.iterdir())) == 3


def test_a_save_waits_for_one_that_is_about_to_finish(tmp_path, monkeypatch):
    other, replace = threading.Thread(target=save, args=(tmp_path / "new", 2)), Path.replace

    def late(self, target):
        if self.name == folders.MANIFEST and other.ident is None:
            other.start()
            other.join(0.2)
            assert other.is_alive()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", late)
    save(tmp_path / "new", 1)
    other.join()
    assert number_in(tmp_path / "new") == 2


def test_a_load_that_a_save_overtakes_gives_the_newer_result(tmp_path, monkeypatch):
    save(tmp_path, 1)
    load_file = folders.safetensors.torch.load_file

    def overtaken(file):
        monkeypatch.undo()
        save(tmp_path, 2)
        return load_file(file)

    monkeypatch.setattr("safetensors.torch.load_file", overtaken)
    assert number_in(tmp_path) == 2


def test_a_load_writes_nothing(tmp_path):
    save(tmp_path, 1)
    os.utime(tmp_path, ns=(0, 0))
    assert number_in(tmp_path) == 1 and tmp_path.stat().st_mtime_ns == 0


def killed_before(name, write):
    replace = Path.replace
    Path.replace = lambda self, to: os.kill(os.getpid(), signal.SIGKILL) if self.name == name else replace(self, to)
    write()


def test_a_save_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    save(tmp_path, 1)
    mine = {".opquant-notes", "document-mine.json", "draft"}
    for name in mine:
        (tmp_path / name).mkdir()
    (tmp_path / ".opquant-k2j4h5g6/draft").mkdir(parents=True)
    forked(killed_before, folders.MANIFEST, lambda: save(tmp_path, 2)).join()
    forked(killed_before, "report.json", lambda: write_atomically(tmp_path / "report.json", b"old")).join()
    assert number_in(tmp_path) == 1 and len(list(tmp_path.glob("*.lock"))) == 2
    save(tmp_path, 3)
    write_atomically(tmp_path / "report.json", b"new")
    names = {each.name for each in tmp_path.iterdir()}
    assert number_in(tmp_path) == 3 and names > mine and len(names - mine) == 4


def test_a_full_disk_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Path, "write_text", full)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(QuantizationError, match=r"No space left on device\. Make room"):
        save(tmp_path / "result", 1)
    with pytest.raises(QuantizationError, match=r"no room for .*model\.pte: No space left") as raised:
        write_atomically(tmp_path / "model.pte", b"")
    assert isinstance(raised.value, OSError) and raised.value.errno == errno.ENOSPC and not list(tmp_path.iterdir())
