//! A server that the tests of one process share.

use std::panic;
use std::sync::OnceLock;

/// Caches a start-up failure, so that later tests fail without waiting for the same timeout.
pub(crate) struct SharedServer<T>(OnceLock<Result<T, String>>);

impl<T> SharedServer<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get_or_start(&self, name: &str, start: fn() -> T) -> &T {
        let result = self.0.get_or_init(|| {
            panic::catch_unwind(start).map_err(|error| error.downcast_ref::<String>().cloned().unwrap_or_default())
        });
        result.as_ref().unwrap_or_else(|error| panic!("the shared {name} did not start: {error}"))
    }
}
