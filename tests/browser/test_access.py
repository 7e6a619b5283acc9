"""That every kind of page can be read on a phone, in the dark and by keyboard."""

import pytest
from playwright.sync_api import expect

STORY = "--prefill story/prefill.pt2 --decode story/forgetful.pt2 --prompt the --tokenizer story/tokenizer.json"
PAGES = [
    "diff models/llama-outlier.pt2 --target float:fp16 --target tosa:8a8w",
    "diff mobile/float.tflite --target litert:8a8w --inputs mobile/samples --min-sqnr 50",
    "diff verdicts/heads.pt2 verdicts/next-id.pt2 --inputs verdicts/samples",
    "bisect models/gated.pt2 models/gated-twice-wrong.pt2",
    f"decode {STORY}",
    "tune models/cnn.pt2 --target tosa:8a8w --calibrate models/cnn-samples --min-sqnr 40 --out {tmp}/tuned.toml",
    "gate models/cnn.pt2 --target tosa:8a8w --baseline {tmp}/good.json --recipe {tmp}/recipe.toml",
]
# For each element with text: its words, its size on the screen, and its contrast by WCAG's formula.
TEXTS = """() => {
    document.querySelectorAll("details").forEach((own) => (own.open = true));
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const linear = (value) => (value <= 10.3 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const light = (colour) => [0.2126, 0.7152, 0.0722].reduce((sum, by, at) => sum + by * linear(colour[at]), 0.05);
    const ground = (own) => {
        const colour = channels(getComputedStyle(own).backgroundColor);
        return colour[3] === 0 ? ground(own.parentElement) : colour;
    };
    const hasText = (own) => [...own.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    const shown = [...document.querySelectorAll("body *")].filter((own) => hasText(own) && own.getClientRects().length);
    return shown.map((own) => {
        const [style, drawn] = [getComputedStyle(own), own.getScreenCTM?.()];
        const ratio = light(channels(drawn ? style.fill : style.color)) / light(ground(own));
        const scale = drawn ? Math.hypot(drawn.a, drawn.b) : 1;
        return [own.textContent.slice(0, 40), scale * parseFloat(style.fontSize), Math.max(ratio, 1 / ratio)];
    });
}"""


@pytest.fixture(params=PAGES, ids=range(len(PAGES)))
def line(request, driftscope, tmp_path):
    (tmp_path / "recipe.toml").write_text("version = 1\n[[rule]]\nweight_bits = 4\n")
    if request.param.startswith("gate"):
        driftscope(request.param.format(tmp=tmp_path).partition("--recipe")[0] + "--update")
    return request.param.format(tmp=tmp_path)


def test_a_page_fits_a_phone_and_has_contrast_in_both_schemes(visit, line):
    page = visit(line, viewport={"width": 390, "height": 800})
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        texts = page.evaluate(TEXTS)
        assert len(texts) > 50
        assert [own for own in texts if own[1] < 10 or own[2] < 4.5] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_focus_follows_the_panel_and_can_be_seen(visit):
    page = visit(PAGES[0])
    page.locator("h1 a").press("Enter")
    for _ in range(2):
        panel, name = page.locator("#node"), page.inner_text("#node h3")
        expect(panel).to_be_focused()
        expect(panel).to_have_css("outline-style", "solid")
        while not page.locator("#node a:focus").count():
            page.keyboard.press("Tab")
        expect(page.locator("#node a:focus")).to_have_css("outline-style", "solid")
        page.keyboard.press("Enter")
        expect(page.locator("#node h3")).not_to_have_text(name)
