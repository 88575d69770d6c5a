//! A running client driver process.

use std::io::{BufRead, BufReader};
use std::marker::PhantomData;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::{DEFAULT_TIMEOUT, Process, ProgressEvent, create_temp_dir, wait_for, wait_until};

/// The driver is killed when this is dropped. Its progress can still be read after it has finished.
pub struct RunningClient<R> {
    process: Process,
    stdin: Option<ChildStdin>,
    reader: Option<JoinHandle<Option<serde_json::Value>>>,
    events: Arc<Mutex<EventLog>>,
    duration: Duration,
    report: PhantomData<R>,
    _dir: TempDir,
}

#[derive(Default)]
struct EventLog {
    started_ms: Option<u64>,
    progress: Vec<ProgressEvent>,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Started { at_ms: u64 },
    Progress(ProgressEvent),
    Report(serde_json::Value),
}

impl<R: DeserializeOwned> RunningClient<R> {
    pub(crate) fn spawn(name: &str, command: &mut Command, duration: Duration) -> Self {
        let dir = create_temp_dir();
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn(name, command, &dir.path().join("stderr"));
        let (stdin, stdout) = process.take_pipes();
        let lines = BufReader::new(stdout.expect("piped above")).lines().map_while(Result::ok);
        let events = Arc::<Mutex<EventLog>>::default();
        let reader = Some(thread::spawn({
            let events = Arc::clone(&events);
            move || read_events(lines, &events)
        }));
        Self { process, stdin, reader, events, duration, report: PhantomData, _dir: dir }
    }

    /// Waits until the client is about to send or poll, and returns that Unix time in milliseconds.
    #[track_caller]
    pub fn wait_for_start(&mut self) -> u64 {
        wait_for("the driver to start", DEFAULT_TIMEOUT, || {
            self.assert_not_crashed();
            self.events.lock().started_ms
        })
    }

    /// Returns all progress events so far.
    pub fn progress(&self) -> Vec<ProgressEvent> {
        self.events.lock().progress.clone()
    }

    /// Records acknowledged or delivered so far.
    pub fn record_count(&self) -> u64 {
        self.events.lock().progress.iter().map(|event| event.records).sum()
    }

    /// Bytes of record values acknowledged or delivered so far.
    pub fn byte_count(&self) -> u64 {
        self.events.lock().progress.iter().map(|event| event.bytes).sum()
    }

    #[track_caller]
    pub fn wait_for_records(&mut self, records: u64) {
        wait_until(&format!("{records} records"), || {
            self.assert_not_crashed();
            self.record_count() >= records
        });
    }

    /// Returns the client's warnings and errors.
    pub fn read_log(&self) -> String {
        self.process.read_log()
    }

    /// Stops the run, as if its duration had elapsed.
    #[track_caller]
    pub fn stop_client(&mut self) -> R {
        self.stdin = None;
        self.wait_for_report()
    }

    /// Waits for the run to finish, for at most its duration plus [`DEFAULT_TIMEOUT`].
    #[track_caller]
    pub fn wait_for_report(&mut self) -> R {
        let status = self.process.wait_for_exit(self.duration + DEFAULT_TIMEOUT);
        assert!(status.success(), "the driver failed ({status})");
        let reader = self.reader.take().expect("the run has already been finished");
        let report = reader.join().expect("the driver emitted an invalid event").expect("the driver emitted no report");
        serde_json::from_value(report).expect("invalid report")
    }

    #[track_caller]
    fn assert_not_crashed(&mut self) {
        let status = self.process.exit_status();
        assert!(status.is_none_or(|status| status.success()), "the driver failed ({status:?})");
    }
}

fn read_events(lines: impl Iterator<Item = String>, events: &Mutex<EventLog>) -> Option<serde_json::Value> {
    for line in lines {
        match serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line}")) {
            Event::Started { at_ms } => events.lock().started_ms = Some(at_ms),
            Event::Progress(progress) => events.lock().progress.push(progress),
            Event::Report(report) => return Some(report),
        }
    }
    None
}
