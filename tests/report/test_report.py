import dataclasses
import json
import os
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError, Report
from tests.helpers import TARGET, V68, batches, quantized, seq, stock

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = '</script><img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def report():
    torch.manual_seed(0)
    plain = seq(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    return quantized(plain, batches((16, 8), count=6), target=V68, overrides={"2": "16a16w", "4": None}).report


def test_each_op_says_what_it_got_and_why(report):
    first, _, wide, _, last = report.ops
    assert (first.module, first.rule, first.setting) == ("0", "FullyConnected", "the default scheme")
    assert first.formats == {
        "input": "uint8",
        "weight": "int8 per channel",
        "bias": "int32 per channel",
        "output": "uint8",
    }
    assert (wide.setting, wide.formats["weight"]) == ("set_module_name('2')", "int8 per channel")
    assert "from v73 on" in wide.reason
    assert (last.formats, report.fallbacks) == ({}, [last])
    assert [(each.tensor, each.made, each.read) for each in report.requantizations] == [
        ("relu", "uint8", "uint16"),
        ("linear_1", "uint16", "uint8"),
    ]
    assert sum(wide.spread.counts) > 0 and wide.spread.range[1] >= wide.spread.high
    assert 25 < wide.decibels < 60
    assert (report.float_bytes, report.quantized_bytes) == (4 * 4996, 4608 + 4 * (260 + 4 * 128 - 128))
    assert "\nchanged  node 'linear_1' in module '2'" in str(report)


def test_a_stock_script_gets_the_same_and_check_needs_no_data():
    plain, data = seq(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), batches((4, 8))
    quantizer = opquant.OpQuantizer(TARGET).set_module_name("2", None)
    with pytest.raises(QuantizationError, match="before prepare_pt2e"):
        _ = quantizer.report
    stock(plain, data, quantizer)
    checked = opquant.check(plain, data[0], target=TARGET, overrides={"2": None})
    assert [dataclasses.replace(op, spread=None) for op in quantizer.report.ops] == list(checked.ops)
    assert sum(quantizer.report.ops[1].spread.counts) > 0
    assert [op.module for op in checked.fallbacks] == ["2"]
    assert opquant.check(plain, data[0], target=TARGET).fallbacks == []


def test_json_comes_back_whole(report, tmp_path):
    endless = dataclasses.replace(report, steps=(dataclasses.replace(report.steps[0], after=float("inf")),))
    endless.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == endless
    (tmp_path / "newer.json").write_text(json.dumps(json.loads(report.to_json()) | {"format_version": 4}))
    with pytest.raises(QuantizationError, match=r"format_version 4.*Upgrade"):
        Report.load(tmp_path / "newer.json")
    with pytest.raises(QuantizationError, match=r"\.json or \.html"):
        report.save(tmp_path / "report.txt")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_report_opens_whole(version):
    path = Path(__file__).parent / f"report_{version}.json"
    assert json.loads(Report.load(path).to_json()) == json.loads(path.read_text())


def test_a_notebook_gets_the_page_in_a_frame(report):
    assert re.fullmatch(r'<iframe [^<>]*srcdoc="[^<>"]+"></iframe>', report._repr_html_())


PROBE = """
const rows = () => [...document.querySelectorAll("#ops tbody tr")], found = {first: rows().length};
const started = performance.now();
document.querySelectorAll("#ops th button")[0].click();
document.querySelectorAll("#ops th button")[0].click();
found.top = rows()[0].cells[0].textContent;
search.value = "ONERROR linear";
search.oninput();
found.matches = rows().map(row => row.cells[1].firstChild.firstChild.textContent);
found.quick = performance.now() - started < 2000;
found.images = document.images.length;
found.drawings = document.querySelectorAll("#depth svg, #ops svg").length;
document.body.textContent = "FOUND" + encodeURIComponent(JSON.stringify(found));
"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_sorts_and_searches_ten_thousand_ops_and_names_stay_text(report, tmp_path):
    ops = (dataclasses.replace(report.ops[0], module=HOSTILE), *report.ops * 2000)
    page = tmp_path / "report.html"
    page.write_text(f"{dataclasses.replace(report, ops=ops).to_html()}<script>{PROBE}</script>", encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    found = json.loads(urllib.parse.unquote(re.search(r"FOUND(%7B[^<]*)", dom)[1]))
    assert found == {"first": 100, "top": "10001", "matches": [HOSTILE], "quick": True, "images": 0, "drawings": 2}
