//! A real Prometheus, which scrapes one proxy every second and has the shipped alert rules.

use std::fs;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{PortBlock, Process, create_http_agent, create_temp_dir, toolchain, wait_until};

pub struct Prometheus {
    _process: Process,
    ports: PortBlock,
    _dir: TempDir,
}

impl Prometheus {
    /// Every series has the target labels `cluster="eu"` and `kafka_cluster="orders"`.
    pub fn start(target: SocketAddr) -> Self {
        let (ports, dir) = (PortBlock::reserve(), create_temp_dir());
        let labels = json!({ "cluster": "eu", "kafka_cluster": "orders" });
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [toolchain::get_source_path("../deploy/alerts/weir.yml")],
            "scrape_configs": [{ "job_name": "weir", "static_configs": [{ "targets": [target], "labels": labels }] }],
        });
        fs::write(dir.path().join("config"), config.to_string()).expect("failed to write to the temporary directory");
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=config",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={}", ports.address(0)),
        ]);
        let mut process =
            Process::spawn("prometheus", command.current_dir(&dir).stdout(Stdio::null()), &dir.path().join("stderr"));
        wait_until("Prometheus to be ready", || {
            process.assert_running();
            create_http_agent()
                .get(format!("http://{}/-/ready", ports.address(0)))
                .call()
                .is_ok_and(|item| item.status() == 200)
        });
        Self { _process: process, ports, _dir: dir }
    }

    /// Runs an instant query and returns the value of each series.
    #[track_caller]
    pub fn run_query(&self, query: &str) -> Vec<f64> {
        let series = self.fetch_json("query", &[("query", query)])["result"].take();
        series.as_array().into_iter().flatten().filter_map(|item| item["value"][1].as_str()?.parse().ok()).collect()
    }

    #[track_caller]
    pub fn fetch_json(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let request = create_http_agent()
            .get(format!("http://{}/api/v1/{path}", self.ports.address(0)))
            .query_pairs(query.iter().copied());
        let mut response: Value =
            request.call().expect("failed to read the response").body_mut().read_json().expect("invalid JSON");
        assert_eq!(response["status"], "success", "{query:?}: {response}");
        response["data"].take()
    }
}
