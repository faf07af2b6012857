"""Working without what Windows and macOS lack. This is emulated on Linux: neither system runs here."""

import ast
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError
from opquant.runtimes import SimulatorError, Worker, child
from opquant.runtimes.output import captured_output
from opquant.testing._isolation import isolated
from tests.helpers import TARGET, batches, quantized, seq

WITHOUT_POSIX = Path(__file__).with_name("without_posix")
ONLY_POSIX = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the emulation reads /proc")
def test_a_script_quantizes_lowers_and_verifies(tmp_path):
    (scratch := tmp_path / "Ann Lee" / "Temp").mkdir(parents=True)
    settings = {"PYTHONPATH": str(WITHOUT_POSIX), "TMPDIR": str(scratch), "PYTHONWARNDEFAULTENCODING": "1"}
    command = [sys.executable, WITHOUT_POSIX / "script.py", scratch.parent]
    ended = subprocess.run(command, env=os.environ | settings, cwd=scratch.parent, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert (scratch.parent / "starts").read_text() == "x"  # no child has run the script again
    assert not list(scratch.glob("opquant*"))


@pytest.mark.long
def test_a_new_interpreter_stands_in_for_a_fork(monkeypatch):
    def abort():
        os.write(2, b"assert failed\n")
        os.abort()

    monkeypatch.delattr(os, "fork")
    ones = torch.ones(2)
    assert child.in_child(os.getpid) == child.in_child(os.getpid) != os.getpid()
    assert child.in_child(lambda: print("noise") or ones + 1).tolist() == [2, 2]
    with pytest.raises(QuantizationError, match=r"crashed.*log: assert failed$"):
        child.in_child(abort)
    with pytest.raises(SimulatorError, match="cannot be sent"):
        Worker(threading.Lock().locked, "It").call("__bool__")
    with pytest.raises(QuantizationError, match="cannot fork"):
        next(isolated(print, [1], workers=1))
    monkeypatch.setattr(child, "_SECONDS", 1)
    with pytest.raises(SimulatorError, match="did not finish"):
        child.in_child(lambda: time.sleep(60))


def test_no_module_of_posix_is_imported():
    for file in Path(opquant.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            assert ONLY_POSIX.isdisjoint([*names, *([node.module] if isinstance(node, ast.ImportFrom) else [])]), file


def test_python_prints_past_the_console_of_windows(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    with captured_output() as text:
        print("größer")
        assert text() == "größer\n"
    assert capsys.readouterr().out == ""


@pytest.mark.long
def test_a_toolchain_that_cannot_run_says_why(monkeypatch, tmp_path):
    data = batches((2, 4))
    for_htp, for_arm = (
        quantized(seq(nn.Linear(4, 4)), data, target=name, effort="low") for name in (TARGET, "ethos-u:u55-128")
    )
    (scratch := tmp_path / "Ann Lee").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with pytest.raises(QuantizationError, match="without spaces"):
        for_arm.lower()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(QuantizationError, match=r"Linux x86-64 only\. Quantize here"):
        for_htp.lower()
