"""What the page shows."""

import json
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]
FP16 = "diff models/llama-outlier.pt2 --target float:fp16 --target tosa:8a8w"
HOSTILE = "</script><img src=x onerror=window.hacked=1>"
SAMPLES = "--inputs verdicts/samples"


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


def test_a_stored_report_gives_the_same_page(visit, driftscope, tmp_path):
    driftscope(f"{FP16} --json {tmp_path}/report.json --html {tmp_path}/first.html")
    visit(f"report {tmp_path}/report.json")
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "report.html").read_bytes()


def test_decode_marks_the_difference_and_maps_the_caches(visit):
    graphs = "--prefill story/prefill.pt2 --decode story/forgetful.pt2"
    page = visit(f"decode {graphs} --prompt the --tokenizer story/tokenizer.json", color_scheme="dark")
    assert "not updated" in page.inner_text("h1")
    assert (page.locator("#decode mark").count(), page.locator("#decode svg").count()) == (1, 3)


def test_the_gate_and_bisect_have_their_sections(visit, driftscope, tmp_path):
    gate = f"gate models/cnn.pt2 --target tosa:8a8w --baseline {tmp_path}/good.json"
    (tmp_path / "recipe.toml").write_text("version = 1\n[[rule]]\nweight_bits = 4\n")
    driftscope(f"{gate} --update")
    page = visit(f"{gate} --recipe {tmp_path}/recipe.toml")
    assert "The gate fails" in page.inner_text("h1")
    assert "worse" in page.inner_text("#gate")
    assert visit("bisect models/gated.pt2 models/gated-twice-wrong.pt2").locator("#bisection li").count() == 2


def test_a_tuned_recipe_can_be_copied_and_saved(visit, tmp_path):
    recipe = tmp_path / "tuned.toml"
    page = visit(f"tune models/cnn.pt2 --target tosa:8a8w --calibrate models/cnn-samples --min-sqnr 40 --out {recipe}")
    assert "[[rule]]" in recipe.read_text()
    assert page.text_content("#tuned") == recipe.read_text()
    expect(page.locator("#tuning button")).to_have_text("Copy")
    with page.expect_download() as saved:
        page.get_by_role("link", name="Save it").click()
    assert saved.value.path().read_text() == recipe.read_text()


def test_the_headline_of_a_bisection_names_its_nodes(visit):
    page = visit("bisect models/gated.pt2 models/gated-twice-wrong.pt2")
    assert page.locator("h1 a").all_inner_texts() == page.locator("#bisection li a").all_inner_texts()
    assert "2 nodes together" in page.inner_text("header")


def test_the_shares_of_noise_are_not_zero(visit):
    page = visit("diff models/cnn.pt2 --target tosa:8a8w --inputs models/cnn-samples --min-sqnr 50")
    card = page.locator(".finding:has-text('Many small errors')").first
    shares = [int(share.removesuffix("%")) for share in card.locator(".bars").first.locator("b").all_text_contents()]
    assert min(shares) > 0
    assert 50 < sum(shares) <= 103
    assert "(0%)" not in card.text_content()


def test_channels_with_infinities_are_marked(visit):
    page = visit("diff models/llama-outlier.pt2 --target float:fp16", "#node=mul_12")
    assert 0 < page.locator("#node .nonfinite").count() < 4
    assert "marks an infinity" in page.inner_text("#node")


def test_the_figures_are_the_terminals(visit, driftscope):
    line = "diff models/llama-outlier.pt2 --target tosa:8a8w --no-diagnose"
    table = driftscope(f"{line} --all").split("\ntosa:8a8w against")[1]
    printed = {row.split()[0]: row.split() for row in table.splitlines() if row[:1].strip()}
    page = visit(line, "#rows=1000")
    rows = page.eval_on_selector_all("#rows tbody tr", "rows => rows.map(row => [...row.cells].map(c => c.innerText))")
    assert len(rows) > 100
    for row in rows:
        remaining = iter(printed[row[1]])
        assert all(figure in remaining for figure in row[4:9]), row


def test_the_fix_of_a_ruined_slice_shows_that_slice(visit):
    page = visit(f"diff verdicts/heads.pt2 verdicts/one-score.pt2 {SAMPLES}")
    effect = page.locator("#finding-1 figure:has-text('worst part')")
    before, after = effect.locator("b").all_inner_texts()
    assert f"the worst part from {before} to {after}" in page.inner_text("#finding-1")
    assert float(before.split()[0]) < 40


def test_both_graphs_are_drawn_with_the_difference_and_the_way_to_the_output(visit):
    page = visit("diff models/gated.pt2 models/gated-twice-wrong.pt2")
    sides = page.locator("#finding-1 .sides > div")
    assert [side.locator(".fault mark").count() for side in sides.all()] == [1, 1]
    assert len(set(sides.locator("mark").all_inner_texts())) == 2
    left, right = (side.bounding_box() for side in sides.all())
    assert (left["y"], left["x"] + left["width"] <= right["x"]) == (right["y"], True)
    way = page.locator("#finding-1 .path a").all_inner_texts()
    assert [way[0], way[-1]] == [page.inner_text("h1 a"), page.inner_text(".output code")]


def test_a_fix_has_its_cost(visit):
    page = visit("diff models/llama-outlier.pt2 --target float:fp16")
    assert "6 nodes off the chip" in page.inner_text("#finding-1 .cost")


@pytest.mark.parametrize(
    ("line", "drawing"),
    [
        ("diff models/llama-outlier.pt2 --target float:fp16", "table.classes"),
        (f"diff verdicts/heads.pt2 verdicts/next-id.pt2 {SAMPLES}", "table mark"),
    ],
)
def test_an_output_is_shown_in_its_own_kind(visit, line, drawing):
    assert visit(line).locator(".output:has-text('damaged')").locator(drawing).count() > 0
