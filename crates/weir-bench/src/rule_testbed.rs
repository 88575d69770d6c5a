//! Runs a build of weir with very many rules.

use std::fs;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use weir_tests::{Weir, create_temp_dir, wait_for};

use crate::peers::{ProxyKind, ProxySpec};

/// Allows for a debug build.
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);
/// A proxy is idle if it uses under a twentieth of this interval.
const IDLE_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub enum Format {
    Toml,
    Yaml,
}

pub struct RuleTestbed {
    pub weir: Weir,
    config_file: PathBuf,
    directory: TempDir,
}

/// Returns the name and the program of this build and, if there is one, of `--other-weir`.
pub fn list_builds(specs: &[ProxySpec]) -> Vec<(&'static str, &'static Path)> {
    let builds = specs.iter().filter(|spec| matches!(spec.kind, ProxyKind::Weir | ProxyKind::OtherWeir));
    builds.map(|spec| (spec.kind.name(), &*Box::leak(spec.program.as_path().into()))).collect()
}

impl Format {
    pub fn format_rules(self, count: usize, rate: usize) -> String {
        let format_rule = |id| match self {
            Self::Toml => format!("[[quota]]\nclient_id = 'app-{id}'\nproducer_byte_rate = {rate}\n"),
            Self::Yaml => format!("- client_id: app-{id}\n  producer_byte_rate: {rate}\n"),
        };
        let header = if matches!(self, Self::Yaml) { "quota:\n" } else { "" };
        header.to_owned() + &(0..count).map(format_rule).collect::<String>()
    }
}

impl RuleTestbed {
    pub fn start(program: &'static Path, broker: SocketAddr, format: Format, config: &str) -> Result<Self> {
        let directory = create_temp_dir();
        let config_file = directory.path().join(["weir.toml", "weir.yaml"][format as usize]);
        fs::write(&config_file, config)?;
        let arguments = ["run", "--config", config_file.to_str().context("the path is not UTF-8")?];
        let weir = Weir::builder(&[broker]).with_binary(program).args(&arguments).env("WEIR_LOG", "info").start();
        Ok(Self { weir, config_file, directory })
    }

    /// Returns the time until the proxy is ready, or `None` if it exits.
    pub fn restart_with_config(&mut self, config: &str) -> Result<Option<Duration>> {
        self.weir.kill_process();
        fs::write(&self.config_file, config)?;
        let start = Instant::now();
        self.weir.relaunch_process();
        let stat_file = format!("/proc/{}/stat", self.weir.process().id());
        Ok(wait_for("weir to be ready", LOAD_TIMEOUT, || match self.weir.http_get("/readyz") {
            Ok((200, _)) => Some(Some(start.elapsed())),
            _ => fs::read_to_string(&stat_file).is_ok_and(|stat| stat.contains(") Z ")).then_some(None),
        }))
    }

    /// Returns the time from SIGHUP until the rules are applied.
    pub fn reload_config(&self, config: &str) -> Result<Duration> {
        let count_reloads = || self.weir.process().read_log().matches("the config file was reloaded").count();
        let (earlier_count, new_file) = (count_reloads(), self.directory.path().join("new"));
        fs::write(&new_file, config)?;
        fs::rename(new_file, &self.config_file)?;
        let start = Instant::now();
        kill_process(Pid::from_raw(self.weir.process().id().cast_signed()).context("invalid pid")?, Signal::HUP)?;
        wait_for("the reload", LOAD_TIMEOUT, || (count_reloads() > earlier_count).then_some(()));
        Ok(start.elapsed())
    }

    pub fn import_rules(&self, ids: Range<usize>) -> Result<()> {
        let file = self.directory.path().join("described.txt");
        let describe = |id| format!("Quota configs for client-id 'live-{id}' are producer_byte_rate=1000.0\n");
        fs::write(&file, ids.map(describe).collect::<String>())?;
        let result = self.weir.run_cli(&["quota", "import", &file.to_string_lossy()]);
        result.map(drop).map_err(|error| anyhow!("the import failed: {error}"))
    }

    /// In a fleet, a change succeeds only after the proxy has read the store's rules.
    pub fn wait_until_synchronized(&self) {
        let arguments = ["quota", "set", "--client-id", "live-0", "producer_byte_rate=1000"];
        wait_for("the first synchronization", LOAD_TIMEOUT, || self.weir.run_cli(&arguments).ok());
    }

    /// Waits for background work, such as the history of the config file.
    pub fn wait_until_idle(&self) {
        wait_for("weir to be idle", LOAD_TIMEOUT, || {
            let cpu_before = self.weir.process().get_cpu_time();
            std::thread::sleep(IDLE_INTERVAL);
            (self.weir.process().get_cpu_time().saturating_sub(cpu_before) < IDLE_INTERVAL / 20).then_some(())
        });
    }
}
