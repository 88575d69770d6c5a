//! Each action, and its effect on the proxies and on traffic.

use std::time::Duration;

use serde_json::Value;
use weir_tests::{Browser, LoadGenerator, RawClient, Weir, raw, wait_until, wait_until_equal};

use super::{Fixture, LOADER_RATE};
use crate::{measure_produce_latency, start_producer};

pub fn check_raise_and_end(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("limits?search=loader");
    browser.click_element("#active-limits [data-key*=clickstream-loader] button", "Raise");
    browser.type_text("dialog [name=value]", "fast");
    browser.wait_for_text("#effects .danger", "fast");
    browser.type_text("dialog [name=value]", "2 MiB/s");
    browser.click_element("dialog option", "15 minutes");
    // The tenant's ceiling is below the new value.
    browser.wait_for_text("#effects .warning", "768 KiB/s");
    fixture.save_screenshot("raise-dialog");
    browser.wait_for_text("dialog .summary", "15 minutes");
    browser.click_element("dialog button", "Raise the limit");
    assert_eq!(list_live_rules(&fixture.proxies[0]), [] as [Value; 0], "the reason is required");
    fixture.confirm_dialog("nightly backfill", "producer_byte_rate is 2 MiB/s for 15 minutes");
    browser.wait_for_text("#toast .warning", "768 KiB/s");
    let overrides = browser.wait_for_text("#overrides", "nightly backfill");
    assert!(overrides.contains("Ends in 15 min") && overrides.contains("by the admin token"), "{overrides}");
    assert_eq!(list_live_rules(&fixture.proxies[0])[0]["quota"]["scope"], "cluster");
    fixture.save_screenshot("raise-result");

    fixture.open_link("tenants");
    browser.click_element("tbody button", "Raise");
    browser.type_text("dialog [name=value]", "4 MiB/s");
    fixture.confirm_dialog("more room", "producer_byte_rate is 4 MiB/s for 1 hour");
    wait_until("the loaders to exceed both old limits", || {
        LoadGenerator::measure_rates(fixture.loaders.each_ref(), 1.0).iter().sum::<f64>() > 1.8 * LOADER_RATE as f64
    });

    fixture.open_link("limits");
    for value in ["2 MiB/s", "4 MiB/s"] {
        end_override(fixture, value);
    }
    browser.wait_for_text("#overrides", "No live values");

    // From a client's page, a default rule is raised for that client alone.
    fixture.open_client("orders-api");
    browser.click_element("#rules-that-apply button", "Raise");
    fixture.confirm_dialog("sale", "producer_byte_rate is 400 KiB/s");
    assert_eq!(list_live_rules(&fixture.proxies[0])[0]["quota"]["client_id"], "orders-api");
    browser.click_element("#rules-that-apply button", "End");
    fixture.confirm_dialog("sale over", "Removed");
}

pub fn check_containment(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("findings");
    assert!(browser.wait_for_text(".finding.danger", "A metadata storm").contains("inventory-sync"));
    fixture.save_screenshot("finding");
    browser.click_element(".finding button", "Contain");
    fixture.confirm_dialog("storm", "metadata_request_rate is");
    browser.wait_for_text(".finding", "Contained by the metadata_request_rate");
    fixture.metadata_storm = None;
    fixture.open_link("limits");
    end_override(fixture, "metadata_request_rate");
}

pub fn check_forgiveness(fixture: &mut Fixture) {
    // At 1000 B/s, this debt would last over a minute.
    let produce = |kilobytes| measure_produce_latency(&fixture.proxies[0], "debtor", &fixture.topic, kilobytes);
    produce(70);
    fixture.open_client("debtor");
    fixture.browser.click_element("#title button", "Forgive");
    fixture.confirm_dialog("one-off import", "Forgave the debt of 1 budget");
    assert!(produce(1) < Duration::from_secs(10));

    fixture.open_client("misspelt");
    fixture.browser.click_element("#title button", "Set a limit");
    fixture.browser.type_text("dialog [name=value]", "1 MiB/s");
    fixture.browser.wait_for_text("#effects .warning", "misspelt");
    fixture.browser.click_element("dialog button", "Cancel");
}

/// Uses no pointer. The client's name would be a pattern in a rule.
pub fn check_block_by_keyboard(fixture: &mut Fixture) {
    let (browser, proxy) = (&fixture.browser, &fixture.proxies[1]);
    let load = start_producer(proxy, 1, "run*", &fixture.topic, 0);
    load.set_target_rate(Some(50_000));
    fixture.open_link("history");
    browser.reload_page();
    browser.wait_for_text("nav", "Clients");
    press_tab_until(browser, "Clients");
    browser.press_keys("\n/run*");
    wait_until("the search to apply", || !browser.wait_for_text("#traffic", "run*").contains("loader"));
    press_tab_until(browser, "run*");
    browser.press_keys("\n");
    browser.wait_for_text("#rules-that-apply", "200 KiB/s");
    press_tab_until(browser, "Block…");
    browser.press_keys("\n");
    browser.wait_for_text("dialog[open]", "Only this client");
    fixture.save_screenshot("block-dialog");
    browser.press_keys("\x1b");
    assert_eq!(get_focused_text(browser), "Block…");
    browser.press_keys("\nrunaway\n");
    browser.wait_for_text("#block", "runaway");
    wait_until("the block to reach the other proxy", || !is_served(fixture, "run*"));
    assert!(is_served(fixture, "runner"));
    fixture.save_screenshot("blocked-client");

    press_tab_until(browser, "Unblock…");
    browser.press_keys("\nfixed\n");
    wait_until("the block to end", || is_served(fixture, "run*"));

    // A block from the config file is overridden for one client.
    fixture.open_client("retired-1");
    browser.wait_for_text("#block", "retired-*");
    press_tab_until(browser, "Unblock…");
    browser.press_keys("\nstill needed\n");
    wait_until("the exemption to apply", || is_served(fixture, "retired-1"));
    assert!(!is_served(fixture, "retired-2"));
    browser.wait_for_text("#rules-that-apply", "still needed");
    press_tab_until(browser, "End…");
    browser.press_keys("\nmigrated\n");
    browser.wait_for_text("#block", "retired-*");
}

pub fn check_suspension(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    let read_suspension = || fixture.proxies[1].scrape_metrics().sum_samples("weir_quotas_suspended", &[]);
    fixture.loaders.iter().for_each(|loader| loader.set_target_rate(Some(LOADER_RATE)));
    fixture.open_link("");
    browser.click_element("#title button", "Suspend");
    fixture.confirm_dialog("incident 7", "Limits are suspended for 15 minutes");
    wait_until_equal("the suspension to reach the other proxy", 1.0, read_suspension);
    browser.wait_for_text("#verdicts .suspended", "Quotas are suspended");
    assert!(browser.wait_for_text("#notices .suspended", "incident 7").contains("Ends in"));
    fixture.save_screenshot("suspended");

    browser.click_element("#notices button", "Resume");
    fixture.confirm_dialog("incident over", "The suspension is removed");
    wait_until_equal("the suspension to end", 0.0, read_suspension);
    fixture.loaders.iter().for_each(|loader| loader.set_target_rate(None));
    browser.click_element("#toast button", "Dismiss");
}

/// Ends the override whose row in the limits view contains `text`.
fn end_override(fixture: &Fixture, text: &str) {
    let browser = &fixture.browser;
    browser.wait_for_text("#overrides tbody", text);
    let rows = "[...document.querySelectorAll('#overrides tbody tr')]";
    let key = browser.evaluate_expression(&format!("{rows}.find(row => row.innerText.includes('{text}')).dataset.key"));
    browser.click_element(&format!("#overrides [data-key={key}] button"), "End");
    fixture.confirm_dialog("done", "Removed");
    wait_until("the row to be removed", || !browser.get_visible_text("#overrides").contains(text));
}

fn list_live_rules(proxy: &Weir) -> Vec<Value> {
    let rules: Vec<Value> = serde_json::from_str(&proxy.run_cli(&["quota", "list", "--json"]).unwrap()).unwrap();
    rules.into_iter().filter(|rule| rule["source"] == "live").collect()
}

fn is_served(fixture: &Fixture, client_id: &str) -> bool {
    let mut client = RawClient::connect(fixture.proxies[1].broker_address(1)).with_client_id(client_id);
    client.try_call(&raw::build_metadata_request(&fixture.topic), 12).is_ok()
}

fn get_focused_text(browser: &Browser) -> Value {
    browser.evaluate_expression("document.activeElement.textContent")
}

#[track_caller]
fn press_tab_until(browser: &Browser, text: &str) {
    for _ in 0..100 {
        if get_focused_text(browser) == text {
            return;
        }
        browser.press_keys("\t");
    }
    panic!("Tab does not reach {text:?}");
}
