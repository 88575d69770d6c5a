//! The interface through which every command reaches the store, whether it is standalone, in cluster mode or behind
//! Sentinels.

use std::fmt::Display;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use redis::{FromRedisValue, Pipeline, RedisError, Value};

use super::session::{Session, contains_command};
use super::{COMMAND_TIMEOUT, FleetStore, QUOTAS_KEY};
use crate::FleetError;

/// How long a `TIME` reply is extrapolated with the local monotonic clock before it is read again.
const CLOCK_CACHE_TTL: Duration = Duration::from_secs(2);
/// ElastiCache closes a connection 12 hours after its IAM login, which would fail a command.
const MAX_SESSION_AGE: Duration = Duration::from_hours(11);

/// One connection to each node in use. All are opened on demand and closed after any failure.
pub(super) struct ValkeyConnection {
    fleet: FleetStore,
    session: Option<Session>,
    max_session_age: Duration,
    /// The [`Session::opened_at`] of the session with a pending `WATCH`.
    watching_session: Option<Instant>,
    /// The last `TIME` reply, and when it was received.
    cached_time: Option<(Timestamp, Instant)>,
}

impl ValkeyConnection {
    pub fn new(fleet: &FleetStore) -> Self {
        let (fleet, max_session_age) = (fleet.clone(), MAX_SESSION_AGE);
        Self { fleet, session: None, max_session_age, watching_session: None, cached_time: None }
    }

    pub fn format_key(&self, name: impl Display) -> String {
        self.fleet.format_key(name)
    }

    /// Formats keys that one transaction may use together. In cluster mode, each key after the first ends with the
    /// first as its hash tag. They then share a slot, and still match the same ACL patterns.
    pub fn format_colocated_keys<const N: usize>(&mut self, names: [&str; N]) -> Result<[String; N], FleetError> {
        let mut keys = names.map(|name| self.format_key(name));
        if let ([first, others @ ..], true) = (&mut keys[..], self.is_cluster()?) {
            others.iter_mut().for_each(|key| *key = format!("{key}{{{first}}}"));
        }
        Ok(keys)
    }

    /// Connects if necessary, and returns true if the store is in cluster mode.
    pub fn is_cluster(&mut self) -> Result<bool, FleetError> {
        let session = self.take_session()?;
        Ok(self.session.insert(session).is_cluster)
    }

    /// Returns the store's time, so that the proxies' clocks need not be synchronized.
    pub fn read_time(&mut self) -> Result<Timestamp, FleetError> {
        if let Some((time, read_at)) = self.cached_time.filter(|(_, read_at)| read_at.elapsed() < CLOCK_CACHE_TTL) {
            return Ok(time + read_at.elapsed());
        }
        let mut commands = redis::pipe();
        if self.is_cluster()? {
            // The key routes `TIME`, so that all proxies read the clock of the same shard.
            commands.cmd("HLEN").arg(self.format_key(QUOTAS_KEY));
        }
        let (seconds, micros): (u32, u32) = self.send_query(commands.cmd("TIME"), COMMAND_TIMEOUT)?;
        let time = Timestamp::UNIX_EPOCH + Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into());
        Ok(self.cached_time.insert((time, Instant::now())).0)
    }

    /// Sends `commands` and returns the reply to the last one.
    pub fn send_query<T: FromRedisValue>(&mut self, commands: &Pipeline, timeout: Duration) -> Result<T, FleetError> {
        let reply = self.send_pipeline(commands, timeout)?.pop().unwrap_or(Value::Nil);
        T::from_redis_value(reply).map_err(|cause| self.wrap_error(cause))
    }

    /// Sends `commands` and returns all replies. The first argument of a command must be its only key.
    ///
    /// A pipeline with `WATCH`, `MULTI` or `TIME` must use only keys from one [`Self::format_colocated_keys`] call.
    pub fn send_pipeline(&mut self, commands: &Pipeline, timeout: Duration) -> Result<Vec<Value>, FleetError> {
        let (cached_time, watching_session) = (self.cached_time.take(), self.watching_session.take());
        let (mut session, commands) = (self.take_session()?, commands.cmd_iter().collect::<Vec<_>>());
        let [has_watch, has_unwatch, has_exec] =
            ["WATCH", "UNWATCH", "EXEC"].map(|name| contains_command(&commands, name));
        let watching_session = watching_session.filter(|_| !has_unwatch);
        let is_watched = has_exec && watching_session.is_some();
        if is_watched && watching_session != Some(session.opened_at) {
            return Err(FleetError::WatchLost);
        }
        let replies = session.send_commands(&self.fleet, &commands, is_watched, timeout)?;
        self.watching_session = has_watch.then_some(session.opened_at).or(watching_session).filter(|_| !has_exec);
        (self.session, self.cached_time) = (Some(session), cached_time);
        Ok(replies)
    }

    pub fn wrap_error(&self, cause: impl Into<RedisError>) -> FleetError {
        FleetError::Valkey { address: self.fleet.address(), cause: cause.into() }
    }

    fn take_session(&mut self) -> Result<Session, FleetError> {
        self.fleet.gate.check_admission()?;
        let session = self.session.take().filter(|session| session.opened_at.elapsed() < self.max_session_age);
        session.map_or_else(|| Session::connect_to_store(&self.fleet), Ok)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::fake_valkey::FakeValkey;

    #[test]
    fn expired_session_reconnects_with_new_credentials_and_aborts_its_transaction() {
        let (mut valkey, login_count) = (FakeValkey::start(""), Arc::new(AtomicUsize::new(0)));
        let counter = Arc::clone(&login_count);
        valkey.fleet.endpoint.password =
            Some(Arc::new(move || Ok(counter.fetch_add(1, Ordering::Relaxed).to_string())));
        let mut connection = ValkeyConnection::new(&valkey.fleet);
        let (mut watch, mut transaction) = (redis::pipe(), redis::pipe());
        watch.cmd("UNWATCH").cmd("WATCH").arg("key");
        transaction.cmd("MULTI").cmd("SET").arg(("key", "value")).cmd("EXEC");
        for commands in [&watch, &transaction, &watch] {
            connection.send_pipeline(commands, COMMAND_TIMEOUT).unwrap();
        }
        assert_eq!(login_count.load(Ordering::Relaxed), 1);

        connection.max_session_age = Duration::ZERO;
        assert!(matches!(connection.send_pipeline(&transaction, COMMAND_TIMEOUT), Err(FleetError::WatchLost)));
        assert_eq!((login_count.load(Ordering::Relaxed), &*valkey.format_log()), (2, "SET\tkey\tvalue\n"));
    }
}
