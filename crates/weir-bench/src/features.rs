//! Times the commands, the API and the console of a platform with 40 teams, and of one with 400.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use kafka_protocol::messages::MetadataRequest;
use tempfile::TempDir;
use weir_tests::{Browser, Cluster, LoadGenerator, RawClient, Weir, create_temp_dir, raw, toolchain, wait_until};

use crate::reports::request_admin_path;
use crate::scale::send_pipelined;
use crate::table::{self, format_median, measure_millis};

const TEAM_COUNTS: [usize; 2] = [40, 400];
const QUOTAS_PER_TEAM: usize = 25;
const CLIENTS_PER_TEAM: usize = 10;
const TEAMS_PER_FINDING: usize = 10;
/// Requests that a storm pipelines, so that a slow broker does not end it.
const STORM_BATCH_SIZE: usize = 10;
const ADMIN_TOKEN: &str = "benchmark";

/// Each command, and text that its output must contain. `DIR` is the directory of the platform's files.
const COMMANDS: [(&str, &str); 12] = [
    ("check --offline --config CONFIG", "team-39.toml"),
    ("quota diff --config CONFIG", ""),
    ("quota list", "team-39-app-24"),
    ("top", "storm-"),
    ("token list", "team-39"),
    ("quota set --tenant team-1 producer_byte_rate=5MB/s --for 1h --reason test", "team-1"),
    ("quota history", "team-1"),
    ("quota set --client-id team-1-* blocked=true --dry-run", "team-1-"),
    ("quota import --dry-run DIR/kafka-users.yaml", "1000"),
    ("quota import --dry-run DIR/terraform.json", "1000"),
    ("quota import --dry-run DIR/rpk.json", "1000"),
    ("usage --by tenant,client_id", "team-39"),
];
/// Each path, and text that its response must contain.
const API_PATHS: [(&str, &str); 4] = [
    ("/v1/whoami", "viewer"),
    ("/v1/status", "metadata_storm"),
    ("/v1/status?tenant=team-39", "team-39-app-1"),
    ("/metrics", "weir_bytes_total"),
];
/// Each view's link, and text that shows that its data has loaded.
const VIEWS: [(&str, &str); 7] = [
    ("overview", "-app-"),
    ("clients?limit=1000", "-app-"),
    ("limits", "-app-"),
    ("tenants", "team-"),
    ("findings", "storm-"),
    ("usage?by=tenant,client_id", "-app-"),
    ("history", "team-1"),
];

/// A proxy whose teams each have an included file, a tenant, a token and active clients.
struct Platform {
    /// Dropped before the proxy.
    _loads: Vec<LoadGenerator>,
    weir: Weir,
    directory: TempDir,
    /// The newest named token.
    viewer_token: String,
}

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let cluster = Cluster::start(&[1]);
    for team_count in TEAM_COUNTS {
        table::print_header([format!("{team_count} teams"), "Elapsed ms".into()]);
        Platform::start_teams(&cluster, team_count)?.measure_features()?;
    }
    Ok(())
}

impl Platform {
    fn start_teams(cluster: &Cluster, team_count: usize) -> Result<Self> {
        let directory = create_temp_dir();
        write_team_files(directory.path(), team_count)?;
        write_import_files(directory.path(), team_count * QUOTAS_PER_TEAM)?;
        let config = format!("include = ['{}/team-*.toml']", directory.path().display());
        let weir = Weir::builder(&cluster.addresses()).config(&config).env("WEIR_ADMIN_TOKEN", ADMIN_TOKEN).start();
        let mut viewer_token = String::new();
        for team in 0..team_count {
            let arguments = ["token", "create", "--role", "viewer", "--name", &format!("team-{team}")];
            viewer_token = weir.run_cli(&arguments).map_err(Error::msg)?.trim().into();
        }
        let loads = start_loads(cluster, &weir, team_count);
        wait_until("the findings", || {
            weir.get_status(&["--limit", "1000"])["findings"]
                .as_array()
                .is_some_and(|findings| findings.len() >= loads.len() - 1)
        });
        Ok(Self { weir, directory, viewer_token, _loads: loads })
    }

    fn measure_features(&self) -> Result<()> {
        for (line, expected) in COMMANDS {
            let time = format_median(|| measure_millis(|| self.run_command(line, expected)))?;
            table::print_row(&format!("`{}`", line.replace("DIR/", "")), [time]);
        }
        for (path, expected) in API_PATHS {
            let time = format_median(|| measure_millis(|| self.request_path(path, expected)))?;
            table::print_row(&format!("`GET {path}`"), [time]);
        }
        let browser = Browser::start();
        browser.open_url(&format!("http://{}/", self.weir.admin_address()));
        browser.type_text("#token", &format!("{ADMIN_TOKEN}\n"));
        browser.wait_for_text("nav", "Overview");
        for (link, expected) in VIEWS {
            browser.open_url(&format!("http://{}/#/{link}", self.weir.admin_address()));
            table::print_row(&format!("Console: `{link}`"), [format_median(|| measure_page_load(&browser, expected))?]);
        }
        Ok(())
    }

    fn run_command(&self, line: &str, expected: &str) -> Result<()> {
        let line = line.replace("CONFIG", &self.weir.config_file().to_string_lossy());
        let line = line.replace("DIR", &self.directory.path().to_string_lossy());
        let output = self.weir.run_cli(&Vec::from_iter(line.split(' '))).map_err(Error::msg).context(line.clone())?;
        ensure!(output.contains(expected), "the output of {line:?} does not contain {expected:?}");
        Ok(())
    }

    fn request_path(&self, path: &str, expected: &str) -> Result<()> {
        let body = request_admin_path(&self.weir, path, &self.viewer_token)?;
        ensure!(body.contains(expected), "the response to {path} does not contain {expected:?}");
        Ok(())
    }
}

/// Returns the milliseconds from a reload until the first frame that shows `expected`.
fn measure_page_load(browser: &Browser, expected: &str) -> Result<f64> {
    browser.reload_page();
    let millis = browser.evaluate_expression(&format!(
        "new Promise(function check(resolve) {{ requestAnimationFrame(() => \
         document.querySelector('main')?.innerText.includes({expected:?}) ? resolve(performance.now()) : check(resolve)) }})"
    ));
    millis.as_f64().with_context(|| format!("the page did not show {expected:?}: {millis}"))
}

fn format_client_id(team: usize, index: usize) -> String {
    format!("team-{team}-app-{index}")
}

fn write_team_files(directory: &Path, team_count: usize) -> Result<()> {
    for team in 0..team_count {
        let format_quota = |index| {
            format!("[[quota]]\nclient_id = '{}'\nproducer_byte_rate = '1MB/s'\n", format_client_id(team, index))
        };
        let tenant = format!("[[tenant]]\nname = 'team-{team}'\nclient_ids = ['team-{team}-*']\n");
        let text = tenant + &String::from_iter((0..QUOTAS_PER_TEAM).map(format_quota));
        fs::write(directory.join(format!("team-{team}.toml")), text)?;
    }
    Ok(())
}

fn write_import_files(directory: &Path, quota_count: usize) -> Result<()> {
    let kafka_user = "---\nkind: KafkaUser\nmetadata:\n  name: NAME\nspec:\n  quotas:\n    producerByteRate: 1000\n";
    let terraform = r#"{"mode": "managed", "type": "kafka_quota", "instances": [{"attributes":
        {"config": {"producer_byte_rate": 1000}, "entity_name": "NAME", "entity_type": "user"}}]}"#;
    let rpk =
        r#"{"entity": [{"name": "NAME", "type": "user"}], "values": [{"key": "producer_byte_rate", "value": "1000"}]}"#;
    let repeat_entry =
        |entry: &str| Vec::from_iter((0..quota_count).map(|index| entry.replace("NAME", &format!("user-{index}"))));
    fs::write(directory.join("kafka-users.yaml"), repeat_entry(kafka_user).concat())?;
    fs::write(
        directory.join("terraform.json"),
        format!(r#"{{"resources": [{}]}}"#, repeat_entry(terraform).join(",\n")),
    )?;
    Ok(fs::write(directory.join("rpk.json"), format!(r#"{{"quotas": [{}]}}"#, repeat_entry(rpk).join(",\n")))?)
}

/// Returns one load for each metadata storm, and one in which every client produces about every two seconds.
fn start_loads(cluster: &Cluster, weir: &Weir, team_count: usize) -> Vec<LoadGenerator> {
    let (topic, address) = (cluster.create_topic(&[1]), weir.broker_address(1));
    let start_storm = |index| {
        let request = raw::build_metadata_request(&topic);
        let connect = move || Ok(RawClient::try_connect(address)?.with_client_id(format!("storm-{index}")));
        LoadGenerator::start(connect, move |client| {
            sleep(Duration::from_millis(200));
            (0..STORM_BATCH_SIZE).try_for_each(|_| client.try_send(&request, 12).map(drop))?;
            (0..STORM_BATCH_SIZE).try_for_each(|_| client.try_receive::<MetadataRequest>().map(drop))?;
            Ok(0)
        })
    };
    let mut loads = Vec::from_iter((0..team_count / TEAMS_PER_FINDING).map(start_storm));
    let produce = raw::build_produce_request(&topic, 0, raw::build_batch("s", 0..1, 100)).with_acks(1);
    let connect = move || RawClient::try_connect(address);
    loads.push(LoadGenerator::start(connect, move |client| {
        let get_client_id = |index| format_client_id(index / CLIENTS_PER_TEAM, index % CLIENTS_PER_TEAM);
        send_pipelined(client, &produce, team_count * CLIENTS_PER_TEAM, get_client_id)?;
        sleep(Duration::from_secs(2));
        Ok(0)
    }));
    loads
}
