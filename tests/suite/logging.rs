//! Logging never delays traffic or shutdown, whatever the reader of standard error does, and omitted lines are counted.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use kafka_protocol::messages::ApiVersionsRequest;
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use serde_json::Value;
use weir_tests::{Cluster, RawClient, Weir, create_temp_dir, wait_until};

/// Far longer than any step takes unless the proxy is blocked.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// The read end of the pipe that is the proxy's standard output and standard error.
struct LogPipe {
    reader: File,
    text: Vec<u8>,
}

impl LogPipe {
    /// Reads what is available, and returns every complete event so far.
    fn read_events(&mut self) -> Vec<Value> {
        let _ = self.reader.read_to_end(&mut self.text);
        let lines = self.text.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        lines.map(|line| serde_json::from_slice(line).unwrap()).collect()
    }
}

fn start_proxy_with_pipe(level: &str) -> (Weir, LogPipe) {
    let directory = create_temp_dir();
    let path = directory.path().join("log");
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let reader = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&path).unwrap();
    let wrapper = ["sh", "-c", r#"exec "$@" >"$0" 2>&1"#, path.to_str().unwrap()].map(String::from);
    let builder = Weir::builder(&[Cluster::shared().bootstrap()]).with_wrapper(wrapper.into());
    (builder.env("WEIR_LOG", level).env("WEIR_LOG_FORMAT", "json").start(), LogPipe { reader, text: Vec::new() })
}

/// Opens `count` connections that send `bytes`, and waits for the proxy to close each.
fn send_bad_requests(weir: &Weir, bytes: &[u8], count: u64) {
    for index in 0..count {
        let mut stream = TcpStream::connect(weir.bootstrap()).unwrap();
        stream.set_read_timeout(Some(STALL_TIMEOUT)).unwrap();
        stream.write_all(bytes).unwrap();
        let result = stream.read(&mut [0]).map_err(|error| error.kind());
        assert_ne!(result, Err(std::io::ErrorKind::WouldBlock), "the proxy stalled at connection {index}");
    }
}

/// Also waits until `bad_request_count` closes have been counted.
fn assert_serves_clients(weir: &Weir, bad_request_count: u64) {
    assert_eq!(RawClient::connect(weir.bootstrap()).call_api(&ApiVersionsRequest::default(), 0).body.error_code, 0);
    let get_count = || weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "bad_request")]);
    wait_until("each close to be counted", || get_count() == bad_request_count as f64);
}

/// Returns the number of `events` with `cause`, and the number that their summaries report as suppressed.
fn count_events(events: &[Value], cause: &str) -> (u64, u64) {
    let filter =
        |field| events.iter().filter(move |event| event[field].as_str().is_some_and(|text| text.contains(cause)));
    (filter("cause").count() as u64, filter("line").map(|event| event["count"].as_u64().unwrap()).sum())
}

#[test]
fn repeated_warning_is_counted_and_hides_no_other() {
    let (mut weir, mut pipe) = start_proxy_with_pipe("info");
    send_bad_requests(&weir, b"GET / HTTP/1.1\r\n", 600);
    send_bad_requests(&weir, b"\xff\xff\xff\xff", 1);
    assert_serves_clients(&weir, 601);
    let mut count_all = || {
        let (logged_count, suppressed_count) = count_events(&pipe.read_events(), "HTTP on a Kafka port");
        assert!(logged_count < 30, "{logged_count} lines");
        logged_count + suppressed_count
    };
    wait_until("the summary after the flood has stopped", || count_all() == 600);

    send_bad_requests(&weir, b"GET / HTTP/1.1\r\n", 50);
    for _ in 0..15 {
        weir.run_cli(&["quota", "set", "--client-id", "app", "request_rate=1"]).unwrap();
    }
    weir.terminate_process();
    assert!(weir.wait_for_exit(STALL_TIMEOUT).success());
    assert_eq!(count_all(), 650, "the last summary is written at exit");
    let events = pipe.read_events();
    assert_eq!(count_events(&events, "negative size"), (1, 0));
    assert_eq!(events.iter().filter(|event| event["message"] == "quota changed").count(), 15);
}

/// The debug level has no rate limit, so it fills the pipe and the queue.
#[test]
fn unread_pipe_blocks_neither_traffic_nor_shutdown() {
    const CONNECTION_COUNT: u64 = 3000;
    let (mut weir, mut pipe) = start_proxy_with_pipe("debug");
    send_bad_requests(&weir, b"\xff\xff\xff\xff", CONNECTION_COUNT);
    assert_serves_clients(&weir, CONNECTION_COUNT);
    let get_dropped_count = || weir.scrape_metrics().sum_samples("weir_log_lines_dropped_total", &[]) as u64;
    wait_until("dropped lines to be counted", || get_dropped_count() > 0);

    let get_reported_count = |events: &[Value]| {
        let reports = events.iter().filter(|event| event["message"].as_str().unwrap().contains("were dropped"));
        reports.map(|event| event["count"].as_u64().unwrap()).sum::<u64>()
    };
    wait_until("the report", || get_reported_count(&pipe.read_events()) > 0);
    let events = pipe.read_events();
    assert_eq!(get_reported_count(&events), get_dropped_count());
    // The close of the valid connection may have been dropped too.
    let total_count = count_events(&events, "negative size").0 + get_dropped_count();
    assert!((CONNECTION_COUNT..=CONNECTION_COUNT + 1).contains(&total_count), "{total_count}");

    send_bad_requests(&weir, b"\xff\xff\xff\xff", CONNECTION_COUNT);
    weir.terminate_process();
    assert!(weir.wait_for_exit(STALL_TIMEOUT).success());
}

#[test]
fn closed_pipe_does_not_stop_the_proxy() {
    let (mut weir, pipe) = start_proxy_with_pipe("info");
    drop(pipe);
    send_bad_requests(&weir, b"\xff\xff\xff\xff", 5);
    weir.run_cli(&["quota", "set", "--client-id", "app", "request_rate=1"]).unwrap();
    assert_serves_clients(&weir, 5);
    weir.terminate_process();
    assert!(weir.wait_for_exit(STALL_TIMEOUT).success());
}
