//! Names, stops and supervises the process's background threads and tasks.
//!
//! A failed task is not restarted, since it may have left shared state inconsistent. The process shuts down
//! gracefully with an error instead, and its orchestrator restarts it.

use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, panic};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Clones share all state.
#[derive(Clone, Default)]
pub struct Supervisor {
    /// Cancelled by a signal or a failure. From then on a task may exit, but a panic is still a failure.
    shutdown: CancellationToken,
    /// Cancelled after connections have drained, because they need the allocator and the meter until then.
    stop: CancellationToken,
    tracker: TaskTracker,
    /// Unparked when `stop` is cancelled.
    threads: Arc<Mutex<Vec<Thread>>>,
    first_failure: Arc<OnceLock<TaskFailure>>,
}

/// Held by a task while it runs. Dropping it in a panic, or before shutdown has begun, reports a failure.
pub struct TaskGuard {
    name: &'static str,
    supervisor: Supervisor,
}

/// Tells a supervised thread when to return.
pub struct StopSignal(CancellationToken);

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum TaskFailure {
    #[error("background task {0:?} panicked")]
    Panicked(&'static str),
    #[error("background task {0:?} stopped unexpectedly")]
    Exited(&'static str),
}

impl Supervisor {
    /// Runs `body` on a new thread. It must run until its [`StopSignal`] is set. Linux shows only the first 15
    /// bytes of `name`.
    pub fn spawn_thread(
        &self,
        name: &'static str,
        body: impl FnOnce(&StopSignal) + Send + 'static,
    ) -> io::Result<Thread> {
        let (supervisor, token) = (self.clone(), self.tracker.token());
        let handle = thread::Builder::new().name(name.into()).spawn(move || {
            let _guards = (supervisor.register_task(name), token);
            body(&StopSignal(supervisor.stop.clone()));
        })?;
        self.threads.lock().push(handle.thread().clone());
        Ok(handle.thread().clone())
    }

    /// Runs `task` on the current runtime. It must not complete, and [`Self::stop_tasks`] cancels it.
    pub fn spawn_task(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let supervisor = self.clone();
        self.tracker.spawn(async move {
            let _guard = supervisor.register_task(name);
            supervisor.stop.run_until_cancelled(task).await;
        });
    }

    /// Supervises a task that the caller spawns and stops. The task must hold the guard in a local variable.
    pub fn register_task(&self, name: &'static str) -> TaskGuard {
        TaskGuard { name, supervisor: self.clone() }
    }

    /// Logs `failure` and begins shutdown.
    pub fn report_failure(&self, failure: TaskFailure) {
        let (TaskFailure::Panicked(task) | TaskFailure::Exited(task)) = failure;
        tracing::error!(task, cause = failure.to_string(), "background task failed");
        self.first_failure.get_or_init(|| failure);
        self.begin_shutdown();
    }

    pub fn begin_shutdown(&self) {
        self.shutdown.cancel();
    }

    /// Completes when a task fails or [`Self::begin_shutdown`] is called.
    pub async fn wait_for_shutdown(&self) {
        self.shutdown.cancelled().await;
    }

    /// Signals all threads and tasks to stop, at once. The returned future waits for them; a thread that is blocked
    /// on I/O delays it, so callers apply a timeout.
    pub fn stop_tasks(&self) -> impl Future<Output = ()> {
        self.begin_shutdown();
        self.stop.cancel();
        self.threads.lock().iter().for_each(Thread::unpark);
        self.tracker.close();
        self.tracker.wait()
    }

    pub fn first_failure(&self) -> Option<TaskFailure> {
        self.first_failure.get().copied()
    }
}

impl Drop for TaskGuard {
    fn drop(&mut self) {
        if thread::panicking() {
            self.supervisor.report_failure(TaskFailure::Panicked(self.name));
        } else if !self.supervisor.shutdown.is_cancelled() {
            self.supervisor.report_failure(TaskFailure::Exited(self.name));
        }
    }
}

impl StopSignal {
    pub fn is_set(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Blocks the thread until the signal is set or `duration` has elapsed, and returns true if it is set. Other
    /// unparks do not shorten the wait.
    pub fn wait_timeout(&self, duration: Duration) -> bool {
        let deadline = Instant::now() + duration;
        while !self.is_set()
            && let Some(remaining) = deadline.checked_duration_since(Instant::now())
        {
            thread::park_timeout(remaining);
        }
        self.is_set()
    }
}

/// Runs `operation` on tokio's blocking pool. A panic resumes in the calling task, where its guard reports it.
pub async fn run_blocking<T: Send + 'static>(operation: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(operation).await.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::timeout;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    async fn wait_for_failure(spawn: impl FnOnce(&Supervisor)) -> Option<TaskFailure> {
        let supervisor = Supervisor::default();
        spawn(&supervisor);
        timeout(TIMEOUT, supervisor.wait_for_shutdown()).await.unwrap();
        supervisor.first_failure()
    }

    #[tokio::test]
    async fn panic_or_early_exit_begins_shutdown() {
        let failures = [
            wait_for_failure(|supervisor| drop(supervisor.spawn_thread("a", |_| panic!("injected")))).await,
            wait_for_failure(|supervisor| supervisor.spawn_task("b", async { panic!("injected") })).await,
            wait_for_failure(|supervisor| supervisor.spawn_task("c", run_blocking(|| panic!("injected")))).await,
            wait_for_failure(|supervisor| drop(supervisor.spawn_thread("d", |_| ()))).await,
            wait_for_failure(|supervisor| supervisor.spawn_task("e", async {})).await,
        ];
        let (panicked, exited) = (TaskFailure::Panicked, TaskFailure::Exited);
        assert_eq!(failures, [panicked("a"), panicked("b"), panicked("c"), exited("d"), exited("e")].map(Some));
    }

    #[tokio::test]
    async fn stop_interrupts_sleep_without_failure() {
        let supervisor = Supervisor::default();
        supervisor.spawn_thread("thread", |stop| assert!(stop.wait_timeout(100 * TIMEOUT))).unwrap();
        supervisor.spawn_task("task", pending());
        timeout(TIMEOUT, supervisor.stop_tasks()).await.unwrap();
        assert_eq!(supervisor.first_failure(), None);
    }

    #[tokio::test]
    async fn panic_during_shutdown_is_a_failure() {
        let supervisor = Supervisor::default();
        supervisor.begin_shutdown();
        supervisor.spawn_thread("thread", |_| panic!("injected")).unwrap();
        timeout(TIMEOUT, supervisor.stop_tasks()).await.unwrap();
        assert_eq!(supervisor.first_failure(), Some(TaskFailure::Panicked("thread")));
    }
}
