//! Debts that outlive their proxy, and their forgiveness.

use std::thread;

use super::*;

const JOB_RATE: u64 = 100_000;

/// Runs `job_count` jobs on each of `worker_count` threads. A job starts a sidecar, writes one batch and exits.
fn assert_jobs_within_quota(worker_count: u64, job_count: u64, batch_kilobytes: u64) {
    let ((store, _acl_dir), topic) = (start_store_with_released_acl(), Cluster::shared().create_topic(&[1]));
    let run_job = || {
        let mut sidecar = start_proxy_as(&store, "weir-sidecar", &format_client_quota("job", JOB_RATE));
        measure_produce_latency(&sidecar, "job", &topic, batch_kilobytes);
        sidecar.terminate_process();
        assert!(sidecar.wait_for_exit(DEFAULT_TIMEOUT).success());
    };
    let start = Instant::now();
    thread::scope(|scope| (0..worker_count).for_each(|_| _ = scope.spawn(|| (0..job_count).for_each(|_| run_job()))));
    let ratio =
        (worker_count * job_count * batch_kilobytes * 1000) as f64 / start.elapsed().as_secs_f64() / JOB_RATE as f64;
    eprintln!("{worker_count} x {job_count} jobs of {batch_kilobytes} kB: {ratio:.2} of the quota");
    // The last batches are written into debt, so an exact limiter gives job_count / (job_count - 1).
    assert!((MIN_RATE_RATIO..=1.3).contains(&ratio), "{ratio:.2} of the quota");
}

#[test]
fn short_lived_sidecars_share_one_quota() {
    assert_jobs_within_quota(1, 5, 300);
}

#[test]
fn concurrent_sidecars_accumulate_debt() {
    assert_jobs_within_quota(2, 6, 150);
}

#[test]
#[ignore = "takes 190 s"]
fn sidecars_with_megabyte_batches_share_one_quota() {
    assert_jobs_within_quota(1, 10, 1000);
    assert_jobs_within_quota(2, 6, 1000);
}

#[test]
fn forgiveness_reaches_every_proxy_and_survives_restarts() {
    let ((mut store, _acl_dir), topic) = (start_store_with_released_acl(), Cluster::shared().create_topic(&[1]));
    let start_proxy = |store: &Valkey, user| start_proxy_as(store, user, &format_client_quota("<default>", 1000));
    let try_produce = |weir: &Weir, client_id| {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        client.produce_and_get_error_code(&build_produce(&topic, "w", 0..200, 1000).with_timeout_ms(1000)) == 0
    };
    let forgive = |weir: &Weir, client_id| weir.run_cli(&["quota", "forgive", "--client-id", client_id]).unwrap();
    let [mut operator, mut stopped, running] = ["weir", "weir", "weir-sidecar"].map(|user| start_proxy(&store, user));
    assert!(try_produce(&stopped, "debtor") && try_produce(&stopped, "other"));
    stopped.terminate_process();
    assert!(stopped.wait_for_exit(DEFAULT_TIMEOUT).success());
    sleep(CONVERGENCE_TIME);
    assert!(!try_produce(&running, "debtor"));

    assert!(forgive(&operator, "debtor").starts_with("forgave the debt"));
    operator.restart_process();
    stopped.restart_process();
    let new_proxy = start_proxy(&store, "weir-sidecar");
    for weir in [&operator, &stopped, &new_proxy, &running] {
        assert!(!try_produce(weir, "other") && try_produce(weir, "debtor"));
    }
    assert!(!try_produce(&operator, "debtor"), "a debt from after the forgiveness must remain");

    let output = forgive(&new_proxy, "other");
    assert!(output.contains("local to this proxy, whose user may not write it"), "{output}");
    assert!(try_produce(&new_proxy, "other") && !try_produce(&running, "other"));

    store.kill_process();
    assert!(forgive(&operator, "other").contains("local to this proxy") && try_produce(&operator, "other"));
    store.restart_process();
    wait_until("the forgiveness to replicate", || try_produce(&running, "other"));
}
