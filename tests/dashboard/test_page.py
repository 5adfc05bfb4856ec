"""The dashboard in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium
from tests.dashboard.web import register_job

MARKUP = '<img src="icon.svg" onload="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, web):
    """It must raise no error, break no rule of its policy, and ask only its own server."""
    errors, asked = [], []
    with browser.new_context(base_url=f"http://{web}") as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or errors.append(said.text))
        page.on("request", asked.append)
        yield page
        assert not errors
        assert all(request.method == "GET" and request.url.startswith(f"http://{web}/") for request in asked)


def test_the_overview_follows_the_log_and_names_stay_text(server, log, page):
    log.append_many("orders", [b"x"] * 1234)
    log.reset_group(MARKUP, "orders", to=34)
    log.queue(MARKUP).put(1)
    register_job(log)
    with log.lock("nightly").hold() as held:
        page.goto("/")
        expect(page.locator("#objects")).to_contain_text(f"fence {held.fence}")
    expect(page.get_by_role("status")).to_contain_text("All is well: 1 server orders 4 shards")
    expect(page.locator("#topics tr", has_text="orders")).to_contain_text("1,234")
    expect(page.locator("#groups tr", has_text=MARKUP)).to_contain_text("1,200")
    expect(page.locator("#objects tr", has_text=MARKUP)).to_contain_text("1 item")
    expect(page.locator("#jobs tr", has_text="totals")).to_contain_text("stoppedpassive")
    expect(page.locator("main img, td b")).to_have_count(0)

    expect(page.locator(".lane")).to_have_count(4)
    log.finalize_shard(0)
    log.append_many("orders", [b"x"] * 100)
    expect(page.locator(".lane.finalized")).to_contain_text("Shard 0")
    expect(page.locator(".cut.newest")).to_have_text(f"cut {log.status().cut:,}")
    expect(page.locator("#latency .line")).not_to_have_count(0)

    server.kill()
    expect(page.get_by_role("status")).to_contain_text("does not answer")


def test_a_figure_from_a_stale_end_is_shown_as_a_lower_bound(log, page):
    def mark_as_stale(route):
        report = route.fetch().json()
        route.fulfill(json=report | {"rows": [row | {"stale": True} for row in report["rows"]]})

    log.append_many("orders", [b"x"] * 12)
    log.reset_group("billing", "orders", to=0)
    register_job(log)
    for name in ("topics", "groups", "jobs"):
        page.route(f"**/api/{name}?*", mark_as_stale)
    page.goto("/")
    for name in ("topics", "groups", "jobs"):
        expect(page.locator(f"#{name}")).to_contain_text("≥ 12")
    page.unroute_all(behavior="wait")


def test_records_are_followed_filtered_and_paged(log, page):
    log.append_many("a", [f"record {n}" for n in range(120)])
    page.goto("/#records")
    values = page.locator(".record .value")
    expect(values).to_have_text([f"record {n}" for n in range(119, 69, -1)])
    log.append("b", MARKUP, key=MARKUP, headers={MARKUP: MARKUP})
    expect(values.first).to_have_text(MARKUP)
    expect(values).to_have_count(51)
    values.first.click()
    expect(page.locator(".details dd")).to_have_text([MARKUP] * 3)
    expect(page.locator("main img, td b")).to_have_count(0)
    expect(page.get_by_role("button", name="Follow")).to_have_attribute("aria-pressed", "false")

    page.get_by_role("button", name="Older").click()
    expect(values.first).to_have_text("record 69")
    page.get_by_role("button", name="Newer").click()
    expect(values.first).to_have_text("record 119")
    page.get_by_label("Key or value contains").fill("record 11")
    page.get_by_label("From position").fill("100")
    page.get_by_role("button", name="Show").click()
    expect(values).to_have_text([f"record {n}" for n in range(119, 109, -1)])
    page.goto("/#records?topic=missing")
    expect(page.locator("#records .failure")).to_contain_text("missing")


def test_quantiles_and_units(page):
    page.goto("/#records")
    assert page.evaluate("""async () => {
        const [{ quantile }, units] = [await import("./rates.js"), await import("./units.js")];
        return [
            [quantile(0.5, [0, 4, 0], [1, 3]), quantile(0.99, [1, 0, 9], [1, 3]), quantile(0.5, [0, 0], [1])],
            [units.size(0), units.size(999_900), units.duration(0.00123), units.utc(9e18)],
        ];
    }""") == [[2, 3, None], ["0 B", "1 MB", "1.23 ms", ""]]
