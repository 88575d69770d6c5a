//! A store with so many live quotas that a proxy reads its log in pages.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::json;
use weir_tests::{now_ms, wait_for};

use super::*;

/// Three pages.
const RULE_COUNT: u64 = 51_000;

fn write_rules(connection: &mut redis::Connection, ids: impl Iterator<Item = u64>, score: u64) {
    let mut commands = redis::pipe();
    for client_id in ids.map(|id| format!("app-{id}")) {
        let field = json!(["", client_id, "", "", "request_rate", false]).to_string();
        let row = json!({
            "user": "", "client_id": client_id, "ip": "", "topic": "", "key": "request_rate", "value": 5.0,
            "scope": null, "expires_ms": null, "at_ms": score / 1000, "by": "alice", "version": score,
        });
        commands.cmd("HSET").arg(("weir:v1:quotas", &field, row.to_string()));
        commands.cmd("ZADD").arg(("weir:v1:quota-log", score, &field));
    }
    commands.exec(connection).unwrap();
}

#[test]
#[ignore = "loads 51,000 rules"]
fn concurrent_writes_make_paged_read_skip_no_rule() {
    let (store, first_score, is_loaded) = (Valkey::start(""), (now_ms() - 1000) * 1000, &AtomicBool::new(false));
    let mut connection = store.open_connection();
    write_rules(&mut connection, 0..RULE_COUNT, first_score);
    let (_weir, row_count) = thread::scope(|scope| {
        // Each write moves one entry from the first page to the end of the log.
        scope.spawn(move || {
            for id in (10_000..20_000).take_while(|_| !is_loaded.load(Ordering::Relaxed)) {
                write_rules(&mut connection, [id].into_iter(), first_score + id);
                thread::sleep(Duration::from_millis(20));
            }
        });
        let weir = Weir::start(Cluster::shared(), &store.to_fleet_config());
        let database = rusqlite::Connection::open(weir.state_dir().join("quotas.db")).unwrap();
        let row_count = wait_for("the first synchronization", Duration::from_secs(180), || {
            let count = database.query_row("SELECT count(value) FROM quota", [], |row| row.get::<_, u32>(0));
            count.ok().filter(|count| *count > 0)
        });
        is_loaded.store(true, Ordering::Relaxed);
        (weir, row_count)
    });
    assert_eq!(u64::from(row_count), RULE_COUNT);
}
