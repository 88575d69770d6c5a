//! Decides when the config files are read, and whether the result applies. It does no I/O.
//!
//! A file that is cut off inside a number, or between entries, is still valid. A reload that looks like that applies
//! only if a later read gives the same reduction.

use std::time::{Duration, Instant};

/// Longer than a stall of a copy over a network, and short enough for a deliberate change during an incident.
pub const CONFIRMATION_DELAY: Duration = Duration::from_secs(5);

/// `F` is the fingerprint of the files.
pub struct ReloadSchedule<F> {
    last_read: F,
    last_polled: F,
    deferral: Option<Deferral>,
}

#[derive(Clone, Copy)]
struct Deferral {
    reduction_digest: u64,
    deadline: Instant,
}

#[derive(Debug, PartialEq)]
pub enum ReloadDecision {
    Apply,
    Defer,
}

impl<F: Clone + PartialEq> ReloadSchedule<F> {
    pub fn new(initial: F) -> Self {
        Self { last_read: initial.clone(), last_polled: initial, deferral: None }
    }

    /// Returns true if the files must be read. They must be unchanged since the previous poll, so that a write that is
    /// in progress is not read.
    pub fn poll_fingerprint(&mut self, fingerprint: F, now: Instant) -> bool {
        let is_stable = std::mem::replace(&mut self.last_polled, fingerprint) == self.last_polled;
        let is_confirmation_due = self.deferral.is_some_and(|deferral| now >= deferral.deadline);
        is_stable && (self.last_polled != self.last_read || is_confirmation_due)
    }

    /// `reduction_digest` is `None` if the files are invalid or cause no reduction. Only a different reduction restarts
    /// the delay, so that frequent changes to other rules cannot postpone a reload forever.
    pub fn handle_read(&mut self, fingerprint: F, reduction_digest: Option<u64>, now: Instant) -> ReloadDecision {
        self.last_read = fingerprint;
        let earlier = self.deferral.filter(|deferral| Some(deferral.reduction_digest) == reduction_digest);
        let first =
            reduction_digest.map(|digest| Deferral { reduction_digest: digest, deadline: now + CONFIRMATION_DELAY });
        self.deferral = earlier.or(first).filter(|deferral| now < deferral.deadline);
        if self.deferral.is_some() { ReloadDecision::Defer } else { ReloadDecision::Apply }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls twice per second for a minute. Each write has its second and its reduction digest, and its position from
    /// 1 is its fingerprint. Returns the second and the position of each write that is applied, and the read count.
    fn simulate_writes(writes: &[(f64, Option<u64>)]) -> (Vec<(f64, usize)>, usize) {
        let (start, mut schedule, mut applied, mut read_count) = (Instant::now(), ReloadSchedule::new(0), vec![], 0);
        for seconds in (0..120).map(|tick| f64::from(tick) / 2.0) {
            let now = start + Duration::from_secs_f64(seconds);
            let position = writes.partition_point(|(written_at, _)| *written_at <= seconds);
            if schedule.poll_fingerprint(position, now) {
                read_count += 1;
                if schedule.handle_read(position, writes[position - 1].1, now) == ReloadDecision::Apply {
                    applied.push((seconds, position));
                }
            }
        }
        (applied, read_count)
    }

    #[test]
    fn ordinary_change_applies_once_it_is_stable() {
        assert_eq!(simulate_writes(&[(1.0, None), (1.5, None)]), (vec![(2.0, 2)], 1));
    }

    #[test]
    fn deliberate_reduction_applies_after_second_read() {
        assert_eq!(simulate_writes(&[(1.0, Some(7))]), (vec![(6.5, 1)], 2));
    }

    #[test]
    fn truncated_file_never_applies_if_write_completes() {
        assert_eq!(simulate_writes(&[(1.0, Some(7)), (6.5, None)]), (vec![(7.0, 2)], 2));
    }

    #[test]
    fn slow_write_restarts_delay_as_it_progresses() {
        let writes = [(1.0, Some(7)), (5.0, Some(8)), (9.0, Some(9)), (13.0, None)];
        assert_eq!(simulate_writes(&writes).0, [(13.5, 4)]);
    }

    #[test]
    fn repeated_truncation_is_deferred_again() {
        let writes = [(1.0, Some(7)), (3.0, None), (20.0, Some(7)), (22.0, None)];
        assert_eq!(simulate_writes(&writes).0, [(3.5, 2), (22.5, 4)]);
    }

    #[test]
    fn unrelated_changes_do_not_postpone_reduction() {
        assert_eq!(simulate_writes(&[(1.0, Some(7)), (3.0, Some(7)), (5.0, Some(7))]).0, [(6.5, 3)]);
    }
}
