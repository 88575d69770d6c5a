//! The login, and what each kind of token sees.

use super::{ADMIN_TOKEN, Fixture};

const ACTION_BUTTONS: &str = "button[aria-haspopup]";

pub fn check_login_keeps_link(fixture: &mut Fixture) {
    let browser = &fixture.browser;
    fixture.open_link("clients?search=payments");
    browser.wait_for_text("#login", "Sign in");
    browser.press_keys("guess\n");
    browser.wait_for_text("#login", "The token is invalid");
    fixture.save_screenshot("login");
    browser.press_keys(&format!("{ADMIN_TOKEN}\n"));
    for _ in 0..2 {
        assert!(!browser.wait_for_text("#traffic", "orders-api").contains("clickstream"));
        let state = browser.evaluate_expression("[location.search + location.hash, search.value]");
        assert_eq!(state, serde_json::json!(["#/clients?search=payments", "payments"]));
        browser.reload_page();
    }
}

pub fn check_roles(fixture: &mut Fixture) {
    let (browser, proxy) = (&fixture.browser, &fixture.proxies[0]);
    let sign_in_with_new_token = |args: &str| {
        let token = proxy.run_cli(&Vec::from_iter(["token", "create"].into_iter().chain(args.split(' ')))).unwrap();
        browser.click_element("button", "Sign out");
        fixture.sign_in(token.trim());
    };
    // Returns the text of the pages, and that of their action buttons.
    let read_pages = |pages: &[(&str, &str)]| {
        let read_page = |(link, expected): &(&str, &str)| {
            fixture.open_link(link);
            browser.wait_for_text("main", expected);
            assert_eq!(browser.get_visible_text(".resource > .banner"), "", "{link}");
            (browser.get_visible_text("body"), browser.get_visible_text(ACTION_BUTTONS))
        };
        pages.iter().map(read_page).unzip::<_, _, String, String>()
    };
    let common_pages = [
        ("overview", "orders-api"),
        ("limits", "orders-backfill"),
        ("client?user=ANONYMOUS&client_id=orders-api", "used"),
        ("tenant?tenant=payments", "orders-api"),
    ];

    sign_in_with_new_token("--name vera --role viewer");
    let (text, buttons) = read_pages(&common_pages);
    assert!(text.contains("clickstream") && buttons.is_empty(), "{buttons}: {text}");

    sign_in_with_new_token("--name payments-team --role operator --tenant payments");
    let other_pages = [
        ("clients", "orders-api"),
        ("findings", "No findings"),
        ("brokers", "Broker 1"),
        ("usage", "orders-api"),
        ("history", "sale over"),
    ];
    let (text, buttons) = read_pages(&[&other_pages[..], &common_pages].concat());
    assert!(!text.contains("clickstream") && !text.contains("analytics") && buttons.is_empty(), "{buttons}: {text}");
    fixture.open_link("overview");
    browser.wait_for_text("#share", "payments");
    fixture.save_screenshot("tenant-token");

    sign_in_with_new_token("--name otto --role operator");
    fixture.open_link("tenant?tenant=payments");
    browser.click_element(ACTION_BUTTONS, "Set a value");
    browser.click_element("dialog option", "weight");
    browser.type_text("dialog [name=value]", "3");
    fixture.confirm_dialog("launch", "weight is 3");
    browser.wait_for_text("#history", "by the otto token");
    browser.click_element("#values button", "End");
    fixture.confirm_dialog("launch over", "Removed");

    proxy.run_cli(&["token", "revoke", "otto"]).unwrap();
    browser.wait_for_text("#login", "revoked");
    assert!(!browser.get_visible_text("body").contains("payments"));
    fixture.sign_in(ADMIN_TOKEN);
}
