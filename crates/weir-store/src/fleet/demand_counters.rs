//! The fleet's total demand on each bucket, stored as three counters per second of the store's clock.
//!
//! Each proxy updates its contribution to the current second's counters, reads their totals, and adds its contribution
//! to the next second's. Its work is independent of the fleet size, and a crashed proxy's demand expires within 2 s.

use std::collections::{HashMap, HashSet};

use redis::{FromRedisValue, Pipeline};
use weir_quota::{ALLOCATION_INTERVAL, BucketId, Demand};

use super::{COMMAND_TIMEOUT, FleetStore, ValkeyConnection};
use crate::FleetError;

const COUNTER_TTL_SECONDS: u32 = 5;
/// `BITFIELD` offsets, in the order of [`Demand::to_array`].
const COUNTER_OFFSETS: [&str; 3] = ["#0", "#1", "#2"];

/// Unix second and bucket id.
type CounterKey = (i64, BucketId);

pub struct DemandCounters {
    connection: ValkeyConnection,
    /// This proxy's contribution to each counter.
    reported: HashMap<CounterKey, Demand>,
    /// Keys of a failed exchange. A stalled server may have recreated them after they expired, with no TTL.
    unconfirmed: Vec<CounterKey>,
}

impl DemandCounters {
    pub fn new(fleet: &FleetStore) -> Self {
        Self { connection: ValkeyConnection::new(fleet), reported: HashMap::new(), unconfirmed: Vec::new() }
    }

    /// Reports `local_demand` and returns the fleet's totals in the same order.
    pub fn exchange_demand(&mut self, local_demand: &[(BucketId, Demand)]) -> Result<Vec<Demand>, FleetError> {
        let error = match self.send_demand(local_demand) {
            Ok(totals) if local_demand.iter().zip(&totals).all(|((_, local), total)| total.active >= local.active) => {
                return Ok(totals);
            }
            Ok(_) => FleetError::DemandLost,
            Err(error) => error,
        };
        // The counters' values are unknown. Reporting everything again may count demand twice, which only lowers shares.
        let reported = std::mem::take(&mut self.reported);
        if self.unconfirmed.is_empty() {
            self.unconfirmed.extend(reported.into_keys());
        }
        Err(error)
    }

    fn send_demand(&mut self, local_demand: &[(BucketId, Demand)]) -> Result<Vec<Demand>, FleetError> {
        let time = self.connection.read_time()?;
        let current_second = time.as_second();
        let is_second_ending = (time + ALLOCATION_INTERVAL * 3 / 2).as_second() > current_second;
        let (mut commands, mut total_indexes) = (redis::pipe(), Vec::new());
        self.reported.retain(|(second, _), _| *second >= current_second);
        let mut idle_keys: HashSet<_> = self.reported.keys().copied().collect();
        for (id, demand) in local_demand {
            let (current_key, next_key) = ((current_second, *id), (current_second + 1, *id));
            total_indexes.push(commands.len());
            self.queue_update(&mut commands, current_key, *demand);
            idle_keys.remove(&current_key);
            if !idle_keys.remove(&next_key) || is_second_ending {
                self.queue_update(&mut commands, next_key, *demand);
            }
        }
        for key in idle_keys {
            self.queue_update(&mut commands, key, Demand::default());
            self.reported.remove(&key);
        }
        for key in &self.unconfirmed {
            commands.cmd("EXPIRE").arg((self.format_key(*key), COUNTER_TTL_SECONDS));
        }
        let replies = self.connection.send_pipeline(&commands, COMMAND_TIMEOUT)?;
        self.unconfirmed.clear();
        let totals = total_indexes.into_iter().map(|index| <[i64; 3]>::from_redis_value_ref(&replies[index]));
        totals.map(|total| total.map(Demand::from).map_err(|cause| self.connection.wrap_error(cause))).collect()
    }

    /// Queues commands that set this proxy's contribution to `demand`. The reply to the first is the fleet's total.
    fn queue_update(&mut self, commands: &mut Pipeline, key: CounterKey, demand: Demand) {
        let previous = self.reported.insert(key, demand).unwrap_or_default();
        commands.cmd("BITFIELD").arg(self.format_key(key));
        for (offset, delta) in COUNTER_OFFSETS.into_iter().zip((demand - previous).to_array()) {
            match delta {
                0 => commands.arg(("GET", "i64", offset)),
                _ => commands.arg(("INCRBY", "i64", offset, delta)),
            };
        }
        if previous == Demand::default() && demand != previous {
            commands.cmd("EXPIRE").arg((self.format_key(key), COUNTER_TTL_SECONDS));
        }
    }

    fn format_key(&self, (second, id): CounterKey) -> String {
        self.connection.format_key(format_args!("demand:{id}:{second}"))
    }
}
