//! Detects the exit of a task that must run as long as the proxy does.

use std::collections::HashMap;
use std::pin::pin;

use tokio::runtime::Handle;
use tokio::task::{Id, JoinError, JoinSet};

/// A worker thread or a long-running task of the proxy has panicked or exited.
#[derive(Debug, thiserror::Error)]
#[error("the proxy's {name} stopped unexpectedly")]
pub struct TaskError {
    pub name: &'static str,
    source: Option<JoinError>,
}

/// Dropping the set aborts its tasks.
#[derive(Default)]
pub(crate) struct SupervisedTasks {
    tasks: JoinSet<()>,
    names: HashMap<Id, &'static str>,
}

impl SupervisedTasks {
    pub fn spawn_task(
        &mut self,
        name: &'static str,
        runtime: &Handle,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.names.insert(self.tasks.spawn_on(task, runtime).id(), name);
    }

    /// Runs `operation` to completion, and calls `on_failure` for each task that fails before then. Returns the first
    /// such failure, or otherwise the result of `operation`.
    pub async fn supervise_until(
        &mut self,
        operation: impl Future<Output = Result<(), TaskError>>,
        on_failure: impl Fn(&TaskError),
    ) -> Result<(), TaskError> {
        let (mut operation, mut result) = (pin!(operation), Ok(()));
        loop {
            tokio::select! {
                biased;
                error = self.wait_for_failure() => {
                    on_failure(&error);
                    result = result.and(Err(error));
                }
                operation_result = &mut operation => return result.and(operation_result),
            }
        }
    }

    /// Waits until a task returns, panics or loses its runtime. Cancel-safe.
    async fn wait_for_failure(&mut self) -> TaskError {
        let (id, source) = match self.tasks.join_next_with_id().await {
            Some(Ok((id, ()))) => (id, None),
            Some(Err(error)) => (error.id(), Some(error)),
            None => std::future::pending().await,
        };
        TaskError { name: self.names[&id], source }
    }

    /// Aborts every task, and waits until each has been dropped.
    pub async fn abort_tasks(&mut self) {
        self.tasks.shutdown().await;
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test]
    async fn task_exit_panic_and_runtime_loss_are_reported() {
        let (mut tasks, runtime) = (SupervisedTasks::default(), Handle::current());
        tasks.spawn_task("healthy task", &runtime, pending());

        tasks.spawn_task("exiting task", &runtime, async {});
        assert_eq!(tasks.wait_for_failure().await.to_string(), "the proxy's exiting task stopped unexpectedly");

        tasks.spawn_task("panicking task", &runtime, async { panic!("injected failure") });
        let error = tasks.wait_for_failure().await;
        assert!(error.name == "panicking task" && error.source.unwrap().is_panic());

        let worker_runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        tasks.spawn_task("worker thread", worker_runtime.handle(), pending());
        std::thread::spawn(move || drop(worker_runtime));
        assert_eq!(tasks.wait_for_failure().await.name, "worker thread");
    }

    #[tokio::test]
    async fn every_failure_is_reported_without_interrupting_operation() {
        let (mut tasks, runtime) = (SupervisedTasks::default(), Handle::current());
        tasks.spawn_task("first task", &runtime, async {});
        tasks.spawn_task("second task", &runtime, async { panic!("injected failure") });

        let (sender, mut failures) = tokio::sync::mpsc::channel(2);
        let mut reported_names = Vec::new();
        let operation = async {
            reported_names.extend([failures.recv().await.unwrap(), failures.recv().await.unwrap()]);
            Ok(())
        };
        let result = tasks.supervise_until(operation, |error| sender.try_send(error.name).unwrap()).await;
        assert_eq!(reported_names, ["first task", "second task"]);
        assert_eq!(result.unwrap_err().name, "first task");
    }
}
