//! Hostile names, refreshes during an interaction, and outages.

use std::fs;

use serde_json::json;
use weir_tests::{LoadGenerator, RawClient, wait_until};

use super::{DESKTOP_SIZE, Fixture};

const INJECTION_CLIENT_ID: &str = "<img src=x onerror=\"window.ran=1\">&a=b#\u{1b}[2J\u{202e} ";

pub fn check_hostile_names(fixture: &mut Fixture) {
    let (browser, address) = (&fixture.browser, fixture.proxies[0].broker_address(1));
    let long_names = ["a", "b"].map(|suffix| "x".repeat(300) + suffix);
    let _loads = [INJECTION_CLIENT_ID, "", &long_names[0], &long_names[1]].map(|client_id| {
        let client_id = client_id.to_owned();
        let connect = move || Ok(RawClient::try_connect(address)?.with_client_id(&client_id));
        let load = LoadGenerator::start_default_producer(connect, &fixture.topic, 0);
        load.set_target_rate(Some(30_000));
        load
    });
    fixture.open_link("clients");
    browser.wait_for_text("#traffic", "(empty)");
    let names = browser.wait_for_text("#traffic a", "&a=b#\\u001b[2J\\u202e\\u0020");
    assert!(!names.contains(['\u{1b}', '\u{202e}']));
    wait_until("two marked and distinct long names", || {
        let names = browser.get_visible_text("#traffic a");
        let long_names = Vec::from_iter(names.lines().filter(|name| name.starts_with("xxx") && name.contains('…')));
        matches!(long_names[..], [first, second] if first != second)
    });
    fixture.save_screenshot("names");
    browser.set_viewport([360, 740], true);
    assert_eq!(browser.get_page_width(), 360);
    browser.set_viewport(DESKTOP_SIZE, false);

    // Rows with similar rates change their order at each refresh, so a click needs a list of one.
    fixture.open_link("clients?search=onerror");
    wait_until("the other clients to be hidden", || !browser.wait_for_text("#traffic", "<img").contains("(empty)"));
    // The link carries the name unchanged, so its page has the client's traffic.
    browser.click_element("#traffic a", "<img");
    browser.wait_for_text("#traffic", "produce");
    browser.click_element("#title button", "Block");
    fixture.confirm_dialog("<script>window.ran=1</script>", "Blocked");
    browser.wait_for_text("#block", "<script>");
    assert_eq!(browser.evaluate_expression("[document.images.length, 'ran' in window]"), json!([0, false]));
    browser.click_element("#block button", "Unblock");
    fixture.confirm_dialog("done", "Removed");
}

pub fn check_refresh_keeps_focus_and_selection(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("clients");
    browser.wait_for_text("#traffic", "orders-api");
    let find_link = |name| format!("[...document.querySelectorAll('#traffic a')].find(link => link.text == '{name}')");
    let is_api_first = || {
        let names = browser.get_visible_text("#traffic a");
        names.find("orders-api") < names.find("orders-backfill")
    };
    wait_until("the initial order", || !is_api_first());
    browser.evaluate_expression(&format!("{}.focus()", find_link("orders-backfill")));
    browser.evaluate_expression(&format!("getSelection().selectAllChildren({})", find_link("orders-api")));

    // Once it is throttled, the selected row moves above the focused one.
    fixture.proxies[0].run_cli(&["quota", "set", "--client-id", "orders-api", "producer_byte_rate=20kB/s"]).unwrap();
    wait_until("the row to move", is_api_first);
    let state = browser.evaluate_expression("[document.activeElement.textContent, getSelection().toString()]");
    assert_eq!(state, json!(["orders-backfill", "orders-api"]));
    fixture.proxies[0].run_cli(&["quota", "remove", "--client-id", "orders-api"]).unwrap();
}

/// Stops the store and both proxies.
pub fn check_outages(fixture: &mut Fixture) {
    fixture.open_link("proxies");
    fs::write(fixture.proxies[1].config_file(), "nonsense").unwrap();
    fixture.browser.wait_for_text("#notices .warning", "The config file was refused");
    fixture.proxies[1].kill_process();
    fixture.browser.wait_for_text("tbody .unknown", "Unknown");
    fixture.save_screenshot("killed-proxy");

    fixture.open_link("overview");
    fixture.store.kill_process();
    fixture.browser.wait_for_text("#notices", "Only this proxy is shown");
    assert_eq!(fixture.browser.get_visible_text("#verdicts .ok"), "");
    fixture.browser.click_element("#active-limits [data-key*=clickstream-loader] button", "Raise");
    fixture.confirm_dialog("outage", "This change is local to this proxy");
    fixture.save_screenshot("store-outage");

    // A frozen proxy accepts requests and never responds. A selection must not hide that.
    fixture.open_link(&format!("overview?proxy={}", find_own_proxy_id(fixture)));
    fixture.browser.wait_for_text("#verdicts .ok", "Not the");
    fixture.browser.evaluate_expression("getSelection().selectAllChildren(document.querySelector('h1'))");
    fixture.proxies[0].set_suspended(true);
    assert_stale(fixture);
    fixture.save_screenshot("stale");
    fixture.proxies[0].set_suspended(false);
    fixture.browser.wait_for_text("#connection", "Live");
    fixture.proxies[0].kill_process();
    assert_stale(fixture);
}

fn find_own_proxy_id(fixture: &Fixture) -> String {
    fixture.proxies[0].get_status(&["--local"])["members"][0]["id"].as_str().unwrap().into()
}

#[track_caller]
fn assert_stale(fixture: &Fixture) {
    fixture.browser.wait_for_text("#stale", "weir is not responding");
    assert_eq!(fixture.browser.get_visible_text("main .ok"), "");
    assert_eq!(fixture.browser.get_visible_text("#verdicts h2").matches("unknown").count(), 3);
}
