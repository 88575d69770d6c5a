//! Hierarchical start-time fair queueing. The queue orders sequences; it has no clock and no notion of capacity.

use std::collections::{BTreeSet, HashMap};

/// Identifies a queued request. Among equal flows, the lowest sequence is first.
pub type QueueSequence = u64;

/// A level keeps the history of at most this many idle flows, plus one for each backlogged flow.
const MAX_IDLE_FLOWS: usize = 256;

/// Divides service equally among the flows of each level. A flow is addressed by a path with one key for each level,
/// such as principal, client.id and connection. All paths in one queue must have the same length.
///
/// The flow that has been charged least is first. A request's own cost does not affect its position, so the cost need
/// not be known until it has been served, and a large request cannot starve.
#[derive(Debug, Default)]
pub struct FairQueue {
    /// The service that a continuously backlogged flow has received, in cost units.
    virtual_time: i64,
    flows: HashMap<u64, Flow>,
    /// The start time, sequence and key of each backlogged flow. Below the last level, only the sequence is set.
    backlog: BTreeSet<(i64, QueueSequence, u64)>,
}

#[derive(Debug)]
struct Flow {
    /// The virtual time at which the flow's next request is due.
    start_time: i64,
    /// The sequence in the flow's `backlog` entry. `None` while the flow is idle.
    sequence: Option<QueueSequence>,
    /// Whether the flow has been queued since it was last served, even if it has left the queue.
    is_unserved: bool,
    children: FairQueue,
}

impl Flow {
    /// An idle flow accumulates no credit: like a new one, it restarts at `min_start_time`.
    fn get_next_start_time(&self, min_start_time: i64) -> i64 {
        if self.is_unserved || self.sequence.is_some() { self.start_time } else { self.start_time.max(min_start_time) }
    }
}

impl FairQueue {
    pub fn insert(&mut self, path: &[u64], sequence: QueueSequence) {
        let Some((&key, rest)) = path.split_first() else {
            self.backlog.insert((0, sequence, 0));
            return;
        };
        let min_start_time = self.get_min_start_time();
        self.update_flow(key, |flow| {
            (flow.start_time, flow.is_unserved) = (flow.get_next_start_time(min_start_time), true);
            flow.sequence.get_or_insert(sequence);
            flow.children.insert(rest, sequence);
        });
    }

    /// The flow keeps its start time, so a request that leaves and returns keeps its position.
    pub fn remove(&mut self, path: &[u64], sequence: QueueSequence) {
        let Some((&key, rest)) = path.split_first() else {
            self.backlog.remove(&(0, sequence, 0));
            return;
        };
        self.update_flow(key, |flow| {
            flow.children.remove(rest, sequence);
            flow.sequence.take_if(|_| flow.children.backlog.is_empty());
        });
    }

    pub fn find_first(&self) -> Option<QueueSequence> {
        let (_, sequence, key) = self.backlog.first()?;
        self.flows.get(key).map_or(Some(*sequence), |flow| flow.children.find_first())
    }

    /// Whether `sequence` is first, or would be if it were inserted.
    pub fn is_first(&self, path: &[u64], sequence: QueueSequence) -> bool {
        let Some(&(first_start_time, first_sequence, first_key)) = self.backlog.first() else { return true };
        let Some((key, rest)) = path.split_first() else { return sequence <= first_sequence };
        match self.flows.get(key) {
            Some(flow) if flow.sequence.is_some() => *key == first_key && flow.children.is_first(rest, sequence),
            flow => {
                let min_start_time = self.get_min_start_time();
                let start_time = flow.map_or(min_start_time, |flow| flow.get_next_start_time(min_start_time));
                (start_time, sequence, *key) < (first_start_time, first_sequence, first_key)
            }
        }
    }

    /// Call when a request of `path` is served because it is first.
    pub fn advance_to(&mut self, path: &[u64]) {
        if let Some((key, rest)) = path.split_first()
            && let Some(flow) = self.flows.get_mut(key)
        {
            self.virtual_time = self.virtual_time.max(flow.start_time);
            flow.is_unserved = false;
            flow.children.advance_to(rest);
        }
    }

    /// Moves each flow on `path` back by the cost for its level. Dividing a level's cost by the flow's weight gives
    /// weighted shares.
    pub fn charge_flow(&mut self, path: &[u64], costs: &[u64]) {
        let ([key, rest @ ..], [cost, lower_costs @ ..]) = (path, costs) else { return };
        let (key, cost) = (*key, *cost);
        let (virtual_time, mut was_behind, mut is_idle) = (self.virtual_time, false, false);
        self.update_flow(key, |flow| {
            (was_behind, is_idle) = (flow.start_time < virtual_time, flow.sequence.is_none());
            flow.start_time = flow.start_time.max(virtual_time).saturating_add_unsigned(cost);
            flow.is_unserved = false;
            flow.children.charge_flow(rest, lower_costs);
        });
        // `advance_to` has no effect for a new flow, so a stream of new flows would otherwise starve the old ones.
        if was_behind {
            let contender_count = self.backlog.len() + usize::from(is_idle);
            self.virtual_time = virtual_time.saturating_add_unsigned(cost.div_ceil(contender_count as u64));
        }
    }

    /// Returns the service that the flow at `path`, which may be a prefix, has received beyond its fair share.
    pub fn get_excess_service(&self, path: &[u64]) -> u64 {
        match path.split_first().and_then(|(key, rest)| Some((self.flows.get(key)?, rest))) {
            Some((flow, [])) => flow.start_time.saturating_sub(self.virtual_time).try_into().unwrap_or(0),
            Some((flow, rest)) => flow.children.get_excess_service(rest),
            None => 0,
        }
    }

    /// A new or idle flow starts just before the virtual time, and so ahead of every flow that has used its share.
    fn get_min_start_time(&self) -> i64 {
        self.virtual_time - 1
    }

    /// Creates the flow if necessary, and keeps its `backlog` entry consistent with the changes of `update`.
    fn update_flow(&mut self, key: u64, update: impl FnOnce(&mut Flow)) {
        if self.flows.len() >= 2 * self.backlog.len() + MAX_IDLE_FLOWS && !self.flows.contains_key(&key) {
            self.evict_idle_flows();
        }
        let start_time = self.get_min_start_time();
        let flow = self.flows.entry(key).or_insert(Flow {
            start_time,
            sequence: None,
            is_unserved: false,
            children: Self::default(),
        });
        let get_entry = |flow: &Flow| Some((flow.start_time, flow.sequence?, key));
        let old_entry = get_entry(flow);
        update(flow);
        if get_entry(flow) != old_entry {
            old_entry.inspect(|entry| _ = self.backlog.remove(entry));
            self.backlog.extend(get_entry(flow));
        }
    }

    /// Evicts the idle flows that have no excess service, or all idle flows if too many have.
    fn evict_idle_flows(&mut self) {
        self.flows.retain(|_, flow| flow.sequence.is_some() || flow.start_time > self.virtual_time);
        if self.flows.len() > self.backlog.len() + MAX_IDLE_FLOWS / 2 {
            self.flows.retain(|_, flow| flow.sequence.is_some());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_flow_count_is_bounded() {
        let mut queue = FairQueue::default();
        queue.insert(&[0], 0);
        (1..10_000).for_each(|key| queue.charge_flow(&[key], &[u64::from(u32::MAX) / key]));
        assert!(queue.flows.len() <= MAX_IDLE_FLOWS + 2);
        assert_eq!(queue.find_first(), Some(0));
    }
}
