"""The HTML report in a headless Chromium. DRIFTSCOPE names the binary, by default the debug build."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("DRIFTSCOPE", ROOT / "target/debug/driftscope")
FP16 = "diff models/llama-outlier.pt2 --target float:fp16 --target tosa:8a8w"
HOSTILE = "</script><img src=x onerror=window.hacked=1>"


def driftscope(line):
    done = subprocess.run([BINARY, *line.split()], cwd=ROOT / "fixtures", capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a command's page, which must log no error and ask for nothing."""
    problems = []

    def opened(line, fragment="", **options):
        file, page = tmp_path / "report.html", browser.new_page(**options)
        driftscope(f"{line} --html {file}")
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or problems.append(request.url))
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    assert problems == []


def column(page, index):
    return page.locator(f"#rows tbody td:nth-child({index})").all_inner_texts()


def test_the_headline_and_findings_read_without_javascript(visit):
    page = visit("diff models/llama-outlier.pt2 --target float:fp16", java_script_enabled=False)
    assert "too large for its type" in page.inner_text("h1")
    assert all(words in page.inner_text("#finding-1") for words in ("65504", "networks.py", "float = true"))
    assert page.locator("#depth svg").count() == 3


def test_clicking_a_finding_shows_its_node(visit):
    page = visit(FP16)
    link = page.locator(".finding:has-text('overflow') > summary a").first
    link.click()
    expect(page.locator("#node h3")).to_contain_text(link.inner_text())
    expect(page.locator("#node")).to_be_in_viewport()
    assert page.inner_text("#tree .chosen a") == link.inner_text()
    assert page.locator("#stage option:checked").inner_text() == "float:fp16"
    page.locator("#node svg a").last.click()
    expect(page.locator("#node h3")).to_contain_text("mean")


def test_a_fragment_opens_a_node_with_its_encoding_and_rule(visit, tmp_path):
    (tmp_path / "recipe.toml").write_text('version = 1\n[[rule]]\nop = "linear"\nactivation_bits = 16\n')
    page = visit(f"diff models/cnn.pt2 --target tosa:8a8w --recipe {tmp_path}/recipe.toml", "#node=linear")
    assert all(words in page.inner_text("#node") for words in ("16 bits", "% clipped", "rule 1", "became"))
    assert all(words in page.inner_text("#reproduce") for words in ("models/cnn.pt2", "SHA-256", "activation_bits"))


def test_searching_filtering_and_sorting_by_keyboard(visit):
    page = visit(FP16)
    page.fill("#search", "layers.1 linear")
    assert len(column(page, 2)) == 7
    assert all(module.startswith("layers.1.") for module in column(page, 4))
    for is_descending in (False, True):
        page.get_by_role("button", name="local dB").press("Enter")
        figures = [float(each) for each in column(page, 5)]
        assert figures == sorted(figures, reverse=is_descending)
    page.fill("#search", "")
    page.select_option("#filter", "weights and constants")
    assert "parameter" in column(page, 3)
    assert "linear" not in column(page, 3)


def test_clicking_the_depth_chart_chooses_a_node(visit):
    page = visit(FP16)
    page.locator(".depth svg").first.click()
    assert "#node=" in page.url


def test_a_hostile_name_stays_text(visit, tmp_path):
    with zipfile.ZipFile(ROOT / "fixtures/models/normalise.pt2") as source:
        with zipfile.ZipFile(tmp_path / "named.pt2", "w") as copy:
            for name in source.namelist():
                copy.writestr(name, source.read(name).replace(b'"clamp_min"', json.dumps(HOSTILE).encode()))
    page = visit(f"diff {tmp_path}/named.pt2 --target float:fp16")
    page.locator("#rows a", has_text=HOSTILE).click()
    expect(page.locator("#node h3")).to_contain_text(HOSTILE)
    assert HOSTILE in page.inner_text("#findings")
    assert (page.locator("img").count(), page.evaluate("window.hacked")) == (0, None)


def test_a_stored_report_gives_the_same_page(visit, tmp_path):
    driftscope(f"{FP16} --json {tmp_path}/report.json --html {tmp_path}/first.html")
    visit(f"report {tmp_path}/report.json")
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "report.html").read_bytes()


def test_decode_marks_the_difference_and_maps_the_caches(visit):
    graphs = "--prefill story/prefill.pt2 --decode story/forgetful.pt2"
    page = visit(f"decode {graphs} --prompt the --tokenizer story/tokenizer.json", color_scheme="dark")
    assert "not updated" in page.inner_text("h1")
    assert (page.locator("#decode mark").count(), page.locator("#decode svg").count()) == (1, 3)


def test_the_gate_and_bisect_have_their_sections(visit, tmp_path):
    gate = f"gate models/cnn.pt2 --target tosa:8a8w --baseline {tmp_path}/good.json"
    (tmp_path / "recipe.toml").write_text("version = 1\n[[rule]]\nweight_bits = 4\n")
    driftscope(f"{gate} --update")
    page = visit(f"{gate} --recipe {tmp_path}/recipe.toml")
    assert "The gate fails" in page.inner_text("h1")
    assert "worse" in page.inner_text("#gate")
    assert visit("bisect models/gated.pt2 models/gated-twice-wrong.pt2").locator("#bisection li").count() == 2
