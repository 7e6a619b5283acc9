"""That links, clicks and the browser's history lead to the right node on the right stage."""

from playwright.sync_api import expect

TARGETS = ["tosa:8a8w", "htp:16a8w", "float:fp16"]
THREE = "diff models/cnn.pt2 --inputs models/cnn-samples " + " ".join(f"--target {own}" for own in TARGETS)
# Where a vertex of a chart's line is in the window.
VERTEX = """(line, at) => {
    const {x, y} = line.points[at].matrixTransform(line.getScreenCTM());
    return [x, y];
}"""


def stage(page):
    return page.locator("#stage option:checked").inner_text()


def view(page):
    sorted_by = page.locator("th[aria-sort$=ing]")
    controls = stage(page), page.input_value("#search"), sorted_by.inner_text(), sorted_by.get_attribute("aria-sort")
    return *controls, page.inner_text("#node h3"), page.inner_text("#rows tbody")


def test_a_click_on_a_line_chooses_that_node_on_that_target(visit):
    page = visit(THREE)
    for series, target in enumerate(TARGETS):
        for at in (2, 5):
            chart = page.locator(".depth svg").first
            chart.scroll_into_view_if_needed()
            page.mouse.click(*chart.locator(f"polyline[stroke='#0070B{series}']").evaluate(VERTEX, at))
            assert stage(page) == target
            page.select_option("#filter", "computed tensors")
            assert page.inner_text("#tree .chosen a") == page.locator("#rows tbody a").nth(at).inner_text()


def test_reloading_and_going_back_give_the_same_view(visit):
    page = visit(THREE)
    page.select_option("#stage", label="htp:16a8w")
    page.fill("#search", "conv")
    page.get_by_role("button", name="local dB").dblclick()
    page.locator("#rows tbody a").first.click()
    first = view(page)
    assert first[:4] == ("htp:16a8w", "conv", "local dB", "descending")
    page.get_by_role("link", name="To reproduce").click()
    page.reload()
    assert view(page) == first
    page.locator("#rows tbody a").nth(1).click()
    page.select_option("#stage", label="float:fp16")
    page.fill("#search", "")
    page.go_back()
    expect(page.locator("#search")).to_have_value("conv")
    assert view(page) == first


def test_a_link_opens_its_node_a_second_time(visit):
    page = visit("diff models/llama-outlier.pt2 --target float:fp16")
    for _ in range(2):
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator("#node")).not_to_be_in_viewport()
        page.click("h1 a")
        expect(page.locator("#node h3")).to_be_in_viewport()


def test_a_regression_leads_to_the_target_that_has_it(visit, driftscope, tmp_path):
    gate = f"gate models/cnn.pt2 --target tosa:8a8w --target htp:16a8w --baseline {tmp_path}/good.json"
    (tmp_path / "recipe.toml").write_text('version = 1\n[[rule]]\ntarget = "htp"\nweight_bits = 4\n')
    driftscope(f"{gate} --update")
    page = visit(f"{gate} --recipe {tmp_path}/recipe.toml")
    for link in (page.locator("h1 a"), page.locator("#gate tr:has-text('worse') a").last):
        page.select_option("#stage", label="tosa:8a8w")
        link.click()
        assert "htp:16a8w" in stage(page)
        assert page.inner_text("#tree .chosen a") == link.inner_text()


def test_a_folded_layers_link_leads_to_the_tensor_that_shows_it(visit):
    page = visit("diff models/cnn.pt2 models/cnn-int8.pt2 --inputs models/cnn-samples --min-sqnr 60")
    links = page.eval_on_selector_all("main a[href*='node=']", "all => [...new Set(all.map(a => a.hash))]")
    assert page.locator("h1 a").count() == 1
    for link in filter(None, links):
        page.goto(page.url.partition("#")[0] + link)
        assert "no aligned tensor" not in page.inner_text("#node")
