//! Live quotas persist across restarts, and a corrupt store fails startup.

use std::time::Duration;
use std::{fs, thread};

use kafka_protocol::messages::AlterClientQuotasRequest;
use weir_tests::quota_api::{build_entry, describe_quotas};
use weir_tests::{Cluster, RawClient, Weir};

#[test]
fn sigkill_loses_no_acknowledged_change() {
    let mut weir = Weir::start(Cluster::shared(), "kafka_quota_calls = 'answer'");
    let mut acknowledged_count = 0;
    for iteration in 0..12 {
        let mut client = RawClient::connect(weir.bootstrap());
        let mut alter_quota = |number: u32| {
            let name = format!("kept-{number}");
            let entry = build_entry(
                &[("client-id", Some(&name))],
                &[("producer_byte_rate", Some(1.0)), ("consumer_byte_rate", Some(2.0))],
            );
            let reply = client.try_call(&AlterClientQuotasRequest::default().with_entries(vec![entry]), 1);
            reply.is_ok_and(|reply| reply.body.entries[0].error_code == 0)
        };
        assert!(alter_quota(acknowledged_count));
        acknowledged_count = thread::scope(|scope| {
            let writer_thread =
                scope.spawn(|| (acknowledged_count + 1..100_000).find(|number| !alter_quota(*number)).unwrap());
            thread::sleep(Duration::from_micros(20_000 + iteration * 7919));
            weir.kill_process();
            writer_thread.join().unwrap()
        });
        weir.restart_process();

        let stored =
            describe_quotas(&mut RawClient::connect(weir.bootstrap()), &[("client-id", 2, None)], true).unwrap();
        let stored: Vec<_> = stored
            .iter()
            .filter(|(entity, _)| entity["client-id"].as_ref().is_some_and(|id| id.starts_with("kept-")))
            .collect();
        assert!(
            (acknowledged_count..=acknowledged_count + 1).contains(&(stored.len() as u32)),
            "{} of {acknowledged_count}",
            stored.len()
        );
        assert!(stored.iter().all(|(_, values)| values.len() == 2), "a change was stored partially");
    }
}

#[test]
fn corrupt_or_locked_store_fails_startup() {
    let mut weir = Weir::start(Cluster::shared(), "");
    weir.run_cli(&["quota", "set", "--client-id", "app", "producer_byte_rate=1024"]).unwrap();
    let (config, file) = (weir.config_file(), weir.state_dir().join("quotas.db"));
    let get_startup_error =
        || Weir::capture_output(Weir::build_command().arg("run").arg("--config").arg(&config)).unwrap_err();
    assert!(get_startup_error().contains("another weir is using"));
    weir.kill_process();

    let original = fs::read(&file).unwrap();
    let mut overwritten = original.clone();
    overwritten[4096..].fill(0xAB);
    for corrupt in [Vec::new(), b"not a database".repeat(500), original[..original.len() / 2].to_vec(), overwritten] {
        fs::write(&file, &corrupt).unwrap();
        let error = get_startup_error();
        assert!(error.contains("quotas.db\" is damaged"), "{error}");
    }
    fs::remove_file(&file).and_then(|()| std::os::unix::fs::symlink("unmounted/quotas.db", &file)).unwrap();
    assert!(get_startup_error().contains("quotas.db"));
    fs::remove_file(&file).and_then(|()| fs::write(&file, original)).unwrap();
    weir.restart_process();
    assert!(weir.run_cli(&["quota", "list"]).unwrap().contains("1 KiB/s"));
}
