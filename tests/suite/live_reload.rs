//! Config file reloads in a running proxy.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::{Pid, Signal, kill_process};
use weir_tests::{Cluster, RawClient, Weir, create_temp_dir, wait_until};

use crate::{build_produce, format_client_quota};

/// Calls `change`, then waits until the reload counter labelled `outcome` increases.
pub fn apply_and_wait_for_reload(weir: &Weir, outcome: &str, change: impl FnOnce()) {
    let count = || weir.scrape_metrics().sum_samples("weir_config_reloads_total", &[("outcome", outcome)]);
    let before = count();
    change();
    wait_until(&format!("the file to be {outcome}"), || count() > before);
}

#[test]
fn reload_keeps_connections_and_debts() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("raw", 100)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1));
    let mut produce_and_get_throttle_time =
        |size| client.call_api(&build_produce(&topic, "r", 0..1, size).with_timeout_ms(100), 12).body.throttle_time_ms;
    produce_and_get_throttle_time(60_000);

    apply_and_wait_for_reload(&weir, "loaded", || {
        fs::write(weir.config_file(), weir.render_config(&format_client_quota("raw", 1000))).unwrap()
    });
    assert!((40_000..61_000).contains(&produce_and_get_throttle_time(10)));

    // Simulates a Kubernetes ConfigMap update, which swaps a parent directory symlink.
    let dir = create_temp_dir();
    let publish_config = |version: &str, text: &str| {
        fs::create_dir(dir.path().join(version)).unwrap();
        fs::write(dir.path().join(version).join("weir.toml"), weir.render_config(text)).unwrap();
        symlink(version, dir.path().join("next"))
            .and_then(|()| fs::rename(dir.path().join("next"), dir.path().join("data")))
            .unwrap();
    };
    apply_and_wait_for_reload(&weir, "loaded", || {
        publish_config("1", &format_client_quota("raw", 2000));
        symlink(dir.path().join("data/weir.toml"), weir.config_file().with_extension("link")).unwrap();
        fs::rename(weir.config_file().with_extension("link"), weir.config_file()).unwrap();
    });
    assert!((15_000..31_000).contains(&produce_and_get_throttle_time(10)));
    apply_and_wait_for_reload(&weir, "loaded", || publish_config("2", ""));
    assert_eq!(produce_and_get_throttle_time(10), 0);

    apply_and_wait_for_reload(&weir, "loaded", || {
        kill_process(Pid::from_raw(weir.process().id() as i32).unwrap(), Signal::HUP).unwrap()
    });
    assert!(!weir.read_log().contains("need a restart"));
}

#[test]
fn invalid_reload_keeps_previous_config() {
    let weir = Weir::start(Cluster::shared(), &format_client_quota("app", 1024));
    let valid_config = weir.render_config(&format_client_quota("app", 2048));
    let get_reload_status = || weir.scrape_metrics().sum_samples("weir_config_last_reload_successful", &[]);
    for invalid_config in [&valid_config[..valid_config.len() - 12], "", &valid_config.replace("2048", "'2Mb'")] {
        apply_and_wait_for_reload(&weir, "refused", || fs::write(weir.config_file(), invalid_config).unwrap());
        assert_eq!(
            (get_reload_status(), weir.run_cli(&["quota", "list"]).unwrap().matches("1 KiB/s").count()),
            (0.0, 2)
        );
    }
    Weir::capture_output(Weir::build_command().args(["quota", "list", "--config"]).arg(weir.config_file())).unwrap();
    assert!(weir.read_log().contains("keeping the previous config") && weir.read_log().contains("bits or bytes"));

    apply_and_wait_for_reload(&weir, "loaded", || {
        fs::write(weir.config_file(), format!("workers = 1\n{valid_config}")).unwrap()
    });
    assert_eq!((get_reload_status(), weir.run_cli(&["quota", "list"]).unwrap().matches("2 KiB/s").count()), (1.0, 2));
    assert!(weir.read_log().contains("need a restart"));
}
