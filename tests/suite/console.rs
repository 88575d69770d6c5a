//! The console in headless Chromium, against real traffic through a fleet of two.
//!
//! If `WEIR_SCREENSHOT_DIRECTORY` is set, each test saves its screenshots there.

mod actions;
mod resilience;
mod roles;
mod views;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use weir_tests::greedy::create_filled_topic;
use weir_tests::{Browser, Cluster, LoadGenerator, LogStorage, PinnedCluster, Topic, Valkey, Weir, raw};

use crate::overload::start_greedy_load;
use crate::{create_connector, start_producer};

const ADMIN_TOKEN: &str = "sesame";
const RULES: &str = "
tenant = [
    { name = 'analytics', client_ids = ['clickstream-*'], producer_byte_rate = '768KiB/s' },
    { name = 'payments', client_ids = ['orders-*'], weight = 2 },
]
quota = [
    { client_id = 'clickstream-loader', scope = 'cluster', producer_byte_rate = '512KiB/s' },
    { client_id = 'orders-backfill', consumer_byte_rate = '100KiB/s', mode = 'shadow' },
    { client_id = '<default>', producer_byte_rate = '200KiB/s' },
    { client_id = 'debtor', producer_byte_rate = 1000 },
    { client_id = 'retired-*', blocked = true },
]";
const LOADER_RATE: u64 = 512 << 10;
const LOADER_RULE: &str = "producer_byte_rate of 512 KiB/s over the cluster for client_id \"clickstream-loader\"";

type Step = fn(&mut Fixture);

/// The steps share one fleet, one browser and one warm-up. Each removes its changes, except the last.
#[test]
fn console_shows_and_changes_a_fleet() {
    let mut fixture = Fixture::start();
    let steps: [(&str, Step); _] = [
        ("login", roles::check_login_keeps_link),
        ("fleet views", views::check_fleet_views),
        ("client page", views::check_client_page),
        ("findings", actions::check_containment),
        ("raise", actions::check_raise_and_end),
        ("forgive", actions::check_forgiveness),
        ("block", actions::check_block_by_keyboard),
        ("suspend", actions::check_suspension),
        ("history", views::check_history),
        ("usage", views::check_usage),
        ("layouts", views::check_phone_and_dark_layouts),
        ("names", resilience::check_hostile_names),
        ("refresh", resilience::check_refresh_keeps_focus_and_selection),
        ("roles", roles::check_roles),
        ("outages", resilience::check_outages),
    ];
    for (name, run_step) in steps {
        let start = Instant::now();
        run_step(&mut fixture);
        // Chromium logs each failed request. A script error or a policy violation has another text.
        let mut messages = fixture.browser.take_console_messages();
        messages.retain(|message| !message.contains("Failed to load resource"));
        assert_eq!(messages, [""; 0], "step {name}");
        eprintln!("{name}: {:.1?}", start.elapsed());
    }
}

#[test]
#[ignore = "takes a minute to fill the charts of docs/status.png"]
fn overview_charts_follow_a_minute_of_traffic() {
    let mut fixture = Fixture::start();
    fixture.metadata_storm = None;
    fixture.sign_in(ADMIN_TOKEN);
    for target_rate in [Some(80_000), Some(180_000), None] {
        fixture.loaders.iter().for_each(|loader| loader.set_target_rate(target_rate));
        thread::sleep(Duration::from_secs(21));
    }
    fixture.browser.wait_for_text("#verdicts", "The quota is slowing clients");
    let chart_width = fixture.browser.evaluate_expression("document.querySelector('.chart .rate').getBBox().width");
    assert!(chart_width.as_f64().unwrap() > 50.0, "{chart_width}");
    fixture.save_screenshot("status");
}

#[test]
#[ignore = "saturates a broker for about 20 s"]
fn brokers_view_names_the_cause_of_an_overload() {
    let (cluster, browser) = (PinnedCluster::start(&[1], LogStorage::Disk), Browser::start());
    let weir = Weir::builder(&cluster.addresses()).config("overload.mode = 'enforce'");
    let weir = weir.env("WEIR_ADMIN_TOKEN", ADMIN_TOKEN).start();
    browser.open_url(&format!("http://{}/#/brokers", weir.admin_address()));
    browser.type_text("#token", &format!("{ADMIN_TOKEN}\n"));
    let _load = start_greedy_load(&cluster, &weir, "greedy", 300);
    browser.wait_for_text("tbody .danger", "Overloaded");
    assert!(browser.wait_for_text("#overload-of-broker-1", "Slowed").contains("greedy"));
    save_screenshot(&browser, "overload");
}

fn save_screenshot(browser: &Browser, name: &str) {
    if let Some(directory) = env::var_os("WEIR_SCREENSHOT_DIRECTORY") {
        browser.save_screenshot(&Path::new(&directory).join(format!("{name}.png")));
    }
}

struct Fixture {
    browser: Browser,
    /// `clickstream-loader`, which exceeds its limit, through each proxy.
    loaders: [LoadGenerator; 2],
    /// `orders-api`, within its limit, and `orders-backfill`, over a shadow rule. Both use only the second proxy.
    _orders: [LoadGenerator; 2],
    /// `inventory-sync`, until its finding has been contained.
    metadata_storm: Option<[LoadGenerator; 4]>,
    /// The first one serves the console.
    proxies: [Weir; 2],
    store: Valkey,
    /// The loaders' topic.
    topic: Topic,
}

impl Fixture {
    fn start() -> Self {
        let (cluster, store) = (Cluster::shared(), Valkey::start(""));
        let config = store.to_fleet_config() + RULES;
        let proxies = [(); 2]
            .map(|()| Weir::builder(&cluster.addresses()).config(&config).env("WEIR_ADMIN_TOKEN", ADMIN_TOKEN).start());
        let (topic, orders_topic) = (cluster.create_topic(&[1]), create_filled_topic(cluster, &[1], 1 << 20, &[10]));
        let loaders = proxies.each_ref().map(|proxy| start_producer(proxy, 1, "clickstream-loader", &topic, 0));
        let fetch = raw::build_fetch_request(&orders_topic, 0, 0).with_max_bytes(30_000);
        let orders = [
            LoadGenerator::start_default_producer(create_connector(&proxies[1], 1, "orders-api"), &orders_topic, 0),
            LoadGenerator::start_fetcher(create_connector(&proxies[1], 1, "orders-backfill"), fetch, 13),
        ];
        orders[0].set_target_rate(Some(60_000));
        orders[1].set_target_rate(Some(300_000));
        // Each connection waits for its responses, so one alone is too slow for a storm on a starved machine.
        let metadata_storm = Some([(); 4].map(|()| {
            let request = raw::build_metadata_request(&topic);
            LoadGenerator::start(create_connector(&proxies[1], 1, "inventory-sync"), move |client| {
                thread::sleep(Duration::from_millis(40));
                client.try_call(&request, 12).map(|_| 0)
            })
        }));
        let fixture =
            Self { browser: Browser::start(), loaders, _orders: orders, metadata_storm, proxies, store, topic };
        fixture.browser.set_viewport(DESKTOP_SIZE, false);
        fixture.open_link("");
        fixture
    }

    /// `link` is the URL's fragment without `#/`.
    fn open_link(&self, link: &str) {
        self.browser.open_url(&format!("http://{}/#/{link}", self.proxies[0].admin_address()));
    }

    fn open_client(&self, encoded_client_id: &str) {
        self.open_link(&format!("client?user=ANONYMOUS&client_id={encoded_client_id}"));
    }

    fn sign_in(&self, token: &str) {
        self.browser.type_text("#token", &format!("{token}\n"));
        self.browser.wait_for_text("nav", "Overview");
    }

    /// Submits the open dialog with `reason`, and waits for the result.
    #[track_caller]
    fn confirm_dialog(&self, reason: &str, expected_result: &str) {
        self.browser.type_text("dialog [name=reason]", &format!("{reason}\n"));
        self.browser.wait_for_text("#toast", expected_result);
    }

    fn save_screenshot(&self, name: &str) {
        save_screenshot(&self.browser, name);
    }
}

const DESKTOP_SIZE: [u32; 2] = [1280, 800];
