//! Decides which requests need not wait for another client's debt.

use crate::{ClientKey, MAX_OVERDRAFT_BYTES};

/// A debt that exceeds the peak by at most `1 / PEAK_TOLERANCE_DIVISOR` of it sets no new peak. A small request that
/// settles just after a large one would otherwise become the debtor for both.
const PEAK_TOLERANCE_DIVISOR: u64 = 64;

/// A bucket's highest settled debt since it was last out of debt.
///
/// A large request is admitted at once and repaid afterwards. As it is repaid, other clients' small requests may bypass
/// the queue and take the debt back up to this peak. They do not wait for the large request, and the rate bound holds.
#[derive(Debug)]
pub(crate) struct PeakDebt {
    /// The client whose charge set the peak.
    debtor: ClientKey,
    bytes: u64,
    /// No request bypasses once this reaches `bytes`, so the queue gets at least half of the rate.
    bypassed_bytes: u64,
}

impl PeakDebt {
    pub fn new(debtor: ClientKey, bytes: u64) -> Self {
        Self { debtor, bytes, bypassed_bytes: 0 }
    }

    pub fn debtor(&self) -> ClientKey {
        self.debtor
    }

    /// The limit on a request's cost plus its client's excess service. Clients with similar requests stay in the queue.
    pub fn get_max_bypass_size(&self) -> u64 {
        self.bytes / 2
    }

    /// Returns the debt at or below which a request of `cost` may bypass the queue, or `None` if it may not.
    pub fn compute_bypass_debt(&self, client: ClientKey, cost: u64, bypass_size: u64) -> Option<u64> {
        let may_bypass = client != self.debtor
            && self.bypassed_bytes.saturating_add(cost) <= self.bytes
            && bypass_size <= self.get_max_bypass_size();
        may_bypass.then(|| self.bytes - cost)
    }

    pub fn record_bypass(&mut self, cost: u64) {
        self.bypassed_bytes = self.bypassed_bytes.saturating_add(cost.max(1));
    }

    /// Records that a charge to `client` has left a settled debt of `bytes`.
    pub fn record_debt(&mut self, client: ClientKey, bytes: u64) {
        if bytes.saturating_sub(self.bytes) > self.bytes / PEAK_TOLERANCE_DIVISOR {
            // A Fetch bypasses on an estimate. If its real size raises the peak, the next one must not raise it again.
            if client != self.debtor && self.bypassed_bytes > 0 && bytes > MAX_OVERDRAFT_BYTES {
                self.bypassed_bytes = u64::MAX;
            }
            (self.debtor, self.bytes) = (client, bytes);
        }
    }
}
