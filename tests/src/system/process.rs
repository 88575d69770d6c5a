//! Child processes and temporary directories that never outlive this process.
//!
//! Destructors do not run for statics, or on Ctrl-C or SIGKILL. Two shells therefore wait for EOF on a pipe that closes
//! when this process exits. The first then kills its process group, which every child joins, and the second removes the
//! temporary directory.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::wait_for;

/// A child process that is killed on drop. If the thread is panicking, the tail of its log is printed.
pub struct Process {
    name: String,
    child: Child,
    stderr: PathBuf,
}

impl Process {
    /// Starts `command`, appending its standard error to the file `stderr`.
    pub fn spawn(name: &str, command: &mut Command, stderr: &Path) -> Self {
        let log = File::options().create(true).append(true).open(stderr);
        let child = command
            .process_group(REAPER.group_leader.id() as i32)
            .stderr(log.expect("failed to write to the temporary directory"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name: name.to_owned(), child, stderr: stderr.to_owned() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns everything written to standard error so far.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }

    /// Returns the user and system CPU time of the live threads.
    pub fn get_cpu_time(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).expect("failed to read /proc").flatten();
        let nanos = threads.filter_map(|thread| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanos.sum())
    }

    pub fn get_resident_bytes(&self) -> u64 {
        self.read_memory_field("VmRSS:")
    }

    /// Returns the peak resident set size since the process started.
    pub fn get_peak_resident_bytes(&self) -> u64 {
        self.read_memory_field("VmHWM:")
    }

    /// Returns the total size of the kernel send and receive queues of its IPv4 TCP sockets.
    pub fn get_queued_bytes(&self) -> u64 {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.id())).expect("failed to read /proc").flatten();
        let open_files: HashSet<_> =
            descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
        let sockets = fs::read_to_string(format!("/proc/{}/net/tcp", self.id())).expect("failed to read /proc");
        let sockets = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let sockets = sockets.filter(|fields| open_files.contains(Path::new(&format!("socket:[{}]", fields[9]))));
        let queues = sockets.flat_map(|fields| fields[4].split(':'));
        queues.map(|queue| u64::from_str_radix(queue, 16).expect("the queue size is not hexadecimal")).sum()
    }

    fn read_memory_field(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).expect("failed to read /proc");
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
        kibibytes.expect("the process is not running") * 1024
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("failed to control the child process")
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.exit_status() {
            panic!("{} exited unexpectedly ({status})", self.name);
        }
    }

    /// Sends SIGTERM and does not wait.
    pub fn send_sigterm(&mut self) {
        self.send_signal(Signal::TERM);
    }

    pub(crate) fn send_signal(&mut self, signal: Signal) {
        // After the child is reaped, its pid may be reused.
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), signal).expect("failed to control the child process");
        }
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&mut self) {
        // Both calls fail only if the child has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self, timeout: Duration) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), timeout, || self.exit_status())
    }

    pub(crate) fn take_pipes(&mut self) -> (Option<ChildStdin>, Option<ChildStdout>) {
        (self.child.stdin.take(), self.child.stdout.take())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_TAIL_LINES)..];
            eprintln!("--- log tail of {} ---\n{}", self.name, tail.join("\n"));
        }
    }
}

/// Creates a directory that is removed on drop or when this process exits.
pub fn create_temp_dir() -> TempDir {
    TempDir::new_in(get_temp_root()).expect("failed to write to the temporary directory")
}

/// Like [`create_temp_dir`], in `/dev/shm`.
pub(crate) fn create_memory_dir() -> TempDir {
    let root = &REAPER.memory_root;
    fs::create_dir_all(root).and_then(|()| TempDir::new_in(root)).expect("failed to write to /dev/shm")
}

pub(crate) fn get_temp_root() -> &'static Path {
    &REAPER.root
}

struct Reaper {
    group_leader: Child,
    _cleanup_shell: Child,
    root: PathBuf,
    /// Created on first use.
    memory_root: PathBuf,
}

static REAPER: LazyLock<Reaper> = LazyLock::new(|| {
    let root = TempDir::with_prefix("weir-").expect("failed to create the temporary directory").keep();
    let memory_root = Path::new("/dev/shm").join(root.file_name().expect("the directory has a generated name"));
    let spawn_shell = |script: &str, stdin: Stdio| {
        Command::new("sh")
            .args(["-c", script, "weir-janitor"])
            .args([&root, &memory_root])
            .process_group(0)
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("failed to run sh")
    };
    let mut group_leader = spawn_shell("read -r _; kill -s KILL 0", Stdio::piped());
    let leader_stdout = group_leader.stdout.take().expect("piped above");
    // A broker that is being killed can still create a file, so the script removes the directory twice.
    let cleanup_script = r#"read -r _; rm -rf "$@"; sleep 1; rm -rf "$@""#;
    let _cleanup_shell = spawn_shell(cleanup_script, leader_stdout.into());
    Reaper { group_leader, _cleanup_shell, root, memory_root }
});

/// Enough lines for a Java stack trace.
const LOG_TAIL_LINES: usize = 40;
