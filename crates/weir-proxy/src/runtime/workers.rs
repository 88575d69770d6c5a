//! The data-path threads. Each has its own runtime, sockets and timers, and a connection stays on one thread, so the
//! threads share no lock.

use std::cell::RefCell;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;
use std::{future, io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;
use weir_meter::Meter;

use crate::clock;
use crate::runtime::batching::WakeupBatcher;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);

thread_local! {
    static BATCHER: RefCell<WakeupBatcher> = RefCell::new(WakeupBatcher::new(clock::now()));
}

pub(crate) struct Worker {
    pub runtime: Handle,
    /// Each connection holds a receiver, so the sender also detects when all have closed.
    pub shutdown: watch::Sender<bool>,
}

impl Worker {
    /// The thread runs until the process exits.
    pub fn spawn_thread(index: usize) -> io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .on_thread_park(|| {
                thread::sleep(BATCHER.with_borrow_mut(|batcher| batcher.compute_pause(clock::now())));
            })
            .build()?;
        let worker = Self { runtime: runtime.handle().clone(), shutdown: watch::Sender::new(false) };
        thread::Builder::new().name(format!("weir-data-{index}")).spawn(move || {
            // The default timer slack would add up to 50 µs to each pause.
            let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
            runtime.block_on(future::pending::<()>());
        })?;
        Ok(worker)
    }

    /// Measures the thread's scheduling delay, which reveals a CPU shortage whatever its cause. Never returns.
    pub fn run_lag_probe(&self, meter: Arc<Meter>) -> impl Future<Output = ()> + use<> {
        let runtime = self.runtime.clone();
        async move {
            loop {
                tokio::time::sleep(PROBE_INTERVAL).await;
                if meter.health.connections.get() > 0 {
                    let sent_at = clock::now();
                    let lag = runtime.spawn(async move { clock::now() - sent_at }).await;
                    meter.health.worker_lag.observe(lag.unwrap_or_default().as_secs_f64());
                }
            }
        }
    }
}

/// See [`WakeupBatcher::record_read`].
pub(crate) fn record_read(connection_id: usize, bytes: usize) {
    BATCHER.with_borrow_mut(|batcher| batcher.record_read(connection_id, bytes));
}
