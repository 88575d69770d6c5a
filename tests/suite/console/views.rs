//! What each view shows.

use std::time::Duration;

use weir_tests::{DEFAULT_TIMEOUT, wait_for, wait_until};

use super::{DESKTOP_SIZE, Fixture, LOADER_RULE};

/// Each view's link, and text that shows that its data has loaded.
const VIEWS: [(&str, &str); 11] = [
    ("overview", "orders-api"),
    ("clients", "orders-api"),
    ("client?user=ANONYMOUS&client_id=clickstream-loader", "used"),
    ("limits", "retired-*"),
    ("tenants", "ceiling"),
    ("tenant?tenant=analytics", "clickstream-loader"),
    ("findings", "indings"),
    ("proxies", "serves this page"),
    ("brokers", "Disks"),
    ("usage?by=tenant,client_id&bill=1000", "orders-api"),
    ("history", "incident"),
];

pub fn check_fleet_views(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("");
    browser.wait_for_text("#verdicts .danger", "The quota is slowing clients");
    // Each proxy has only a share of this limit, and only the other proxy has the orders clients.
    assert!(browser.wait_for_text("#active-limits .danger", "Throttling 1 client").contains("KiB/s of 512 KiB/s"));
    browser.wait_for_text("#active-limits .shadow", "Would throttle 1 client");
    browser.wait_for_text("#clients", "orders-api");
    browser.wait_for_text("#active-limits:has(.chart .allowed)", LOADER_RULE);

    browser.click_element("nav a", "Proxies");
    browser.wait_for_text("tbody tr:nth-child(2)", ":");
    browser.click_element("tbody tr a", &format!(":{}", fixture.proxies[0].bootstrap().port()));
    browser.wait_for_text("#scope", "Only proxy");
    browser.click_element("nav a", "Clients");
    browser.reload_page();
    assert!(!browser.wait_for_text("#traffic", "clickstream-loader").contains("orders-api"));
    browser.click_element("#scope a", "Show the fleet");
    browser.wait_for_text("#traffic", "orders-api");
    browser.wait_for_text("#broker-time", "orders-backfill");
    browser.click_element("#topics a", &fixture.topic.name);
    wait_until("the topic's clients", || !browser.wait_for_text("#traffic", "loader").contains("orders-api"));

    fixture.open_link("clients?limit=1");
    browser.wait_for_text("#traffic", "more not shown");
    browser.click_element("#traffic a", "Show more");
    browser.wait_for_text("#traffic", "orders-backfill");

    fixture.open_link("overview?search=misspelt");
    browser.wait_for_text("#verdicts .unknown", "The quota: unknown");
    fixture.open_link("overview?proxy=misspelt");
    browser.wait_for_text("main", "no proxy has the id or name");

    fixture.open_link("brokers");
    browser.wait_for_text("tbody", "Broker 1");
    browser.wait_for_text("#disks tbody", "iB");
    browser.click_element("nav a", "Tenants");
    browser.wait_for_text("tbody", "ceiling 768 KiB/s");
    browser.click_element("tbody a", "payments");
    browser.wait_for_text("#title", "orders-*");
    assert!(!browser.wait_for_text("#clients", "orders-api").contains("clickstream"));
}

pub fn check_client_page(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("clients");
    browser.click_element("#traffic a", "clickstream-loader");
    browser.wait_for_text("#title", "tenant analytics");
    let rules = browser.wait_for_text("#rules-that-apply", LOADER_RULE);
    assert!(rules.contains("Overrides producer_byte_rate of 200 KiB/s") && rules.contains("weir.toml"), "{rules}");
    browser.wait_for_text("[data-key=Headroom] .danger", "None");

    fixture.open_client("orders-api");
    browser.wait_for_text("#verdicts .ok", "Not the quota");
    // It uses 60 kB/s of 200 KiB/s. An idle budget would show 200.
    wait_until("the headroom of orders-api", || {
        let headroom = browser.wait_for_text("[data-key=Headroom] .accent", "KiB/s");
        headroom.split(' ').next().unwrap().parse().is_ok_and(|kib: f64| (100.0..180.0).contains(&kib))
    });
}

/// Expects the changes of the `actions` module.
pub fn check_history(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("history");
    let history = browser.wait_for_text("tbody", "incident over");
    for expected in ["Set", "Removed", "Forgiven", "Suspended", "Resumed", "nightly backfill", "by the admin token"] {
        assert!(history.contains(expected), "{expected}: {history}");
    }
    fixture.open_client("clickstream-loader");
    assert!(!browser.wait_for_text("#history", "nightly backfill").contains("runaway"));
}

pub fn check_usage(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    wait_for("both proxies' usage", DEFAULT_TIMEOUT, || {
        std::thread::sleep(Duration::from_millis(200));
        fixture.proxies[0].run_cli(&["usage", "--by", "tenant"]).ok().filter(|text| text.contains("payments"))
    });
    fixture.open_link("usage");
    browser.wait_for_text("#usage-chart:has(rect.series-0) .legend", "analytics");
    browser.click_element("[name=subgroup] option", "Client.id");
    browser.type_text("[name=bill]", "1000\n");
    browser.wait_for_text("thead", "Cost");
    browser.reload_page();
    browser.wait_for_text("tbody .indented", "orders-api");
    let costs = browser.get_visible_text("tr:has(.indented) [data-key=Cost]");
    assert_eq!(costs.lines().map(|cost| cost.parse::<f64>().unwrap()).sum::<f64>().round(), 1000.0, "{costs}");

    browser.click_element("button", "Download CSV");
    let csv = browser.read_download("weir-usage.csv");
    assert!(csv.lines().next().unwrap().ends_with("cost") && csv.contains("payments,orders-api,"), "{csv}");

    browser.click_element("tbody a", "payments");
    browser.wait_for_text("main", "Remove filter");
    assert!(!browser.wait_for_text("tbody", "ANONYMOUS").contains("analytics"));
}

pub fn check_phone_and_dark_layouts(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    // Returns the red component of the page's background and of its text.
    let get_brightness = || {
        let colors = "['backgroundColor', 'color'].map(name => getComputedStyle(document.body)[name])";
        let reds = browser.evaluate_expression(&format!("{colors}.map(color => parseInt(color.slice(4)))"));
        serde_json::from_value::<[u8; 2]>(reds).unwrap()
    };
    for (link, expected) in VIEWS {
        fixture.open_link(link);
        browser.wait_for_text("main", expected);
        for (layout, size, scheme) in
            [("dark", DESKTOP_SIZE, "dark"), ("phone", [360, 740], "light"), ("light", DESKTOP_SIZE, "light")]
        {
            browser.set_viewport(size, layout == "phone");
            browser.set_color_scheme(scheme);
            let [background, text] = get_brightness();
            assert!((background < text) == (scheme == "dark") && background.abs_diff(text) > 180, "{link}, {layout}");
            assert!(browser.get_page_width() <= size[0], "{link}, {layout}");
            fixture.save_screenshot(&format!("{}-{layout}", link.split('?').next().unwrap()));
        }
    }
}
