//! Findings: the clients whose requests harm a cluster although they move few bytes.
//!
//! A client is examined under its own names. If those show nothing, it is examined again in the sum of its family: the
//! names that differ only in generated words. That finds an application which has a new client.id each time.

mod detector;
mod kind;
mod name_pattern;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use detector::Detector;
pub use detector::Finding;
pub use kind::FindingKind;
pub use name_pattern::ClientPattern;
use weir_quota::Mode;

use crate::activity_rates::ActivityRates;
use crate::counters::Counters;
use crate::subject::Subject;
use crate::throttle_state::ThrottleCause;

/// Clients, and as many families, that have recently shown a behaviour. At the limit, those that have shown none
/// in the last tick and have no finding are forgotten, and others are not examined until there is room.
const MAX_SUSPECTS: usize = 2000;

#[derive(Debug, Default)]
pub struct FindingTable {
    /// Keyed by the encoded [`Subject`].
    clients: HashMap<Arc<[u8]>, Suspect>,
    families: HashMap<ClientPattern, Suspect>,
    /// The sums of the current tick.
    family_samples: HashMap<ClientPattern, (ActivityRates, Vec<ThrottleCause>)>,
}

#[derive(Debug, Default)]
struct Suspect {
    detector: Detector,
    has_sample: bool,
}

impl FindingTable {
    /// Call in each tick for each client that was recently active. Returns true if it has a finding, alone or in its
    /// family.
    pub(crate) fn add_client(&mut self, counters: &Counters, sample: &ActivityRates, now: Instant) -> bool {
        let causes =
            Vec::from_iter(counters.iter_flows().filter_map(|(_, flow)| flow.get_throttle_cause(Mode::Enforce)));
        if evaluate_sample(&mut self.clients, &counters.key, sample, &causes, now) {
            return true;
        }
        // A client that is about to get its own finding must not give its family one too. A new name may not last.
        let is_new = counters.activity.is_new();
        let is_shown = |kind: &FindingKind| !is_new && *kind != FindingKind::RebalanceLoop && kind.is_shown_by(sample);
        let family = ClientPattern::from_family(counters.decode_subject(), is_new);
        let Some(family) = family.filter(|_| !FindingKind::ALL.iter().any(is_shown)) else { return false };
        let has_finding = self.families.get(&family).is_some_and(|suspect| suspect.detector.has_findings());
        let (sum, family_causes) = self.family_samples.entry(family).or_default();
        sum.add_client(sample);
        for cause in causes {
            match family_causes.iter_mut().find(|known| Arc::ptr_eq(&known.limit, &cause.limit)) {
                Some(known) => known.ends_at = known.ends_at.max(cause.ends_at),
                None => family_causes.push(cause),
            }
        }
        has_finding
    }

    /// Call after [`Self::add_client`].
    pub(crate) fn finish_tick(&mut self, now: Instant) {
        for (family, (sample, causes)) in std::mem::take(&mut self.family_samples) {
            evaluate_sample(&mut self.families, &family, &sample, &causes, now);
        }
        advance_idle_suspects(&mut self.clients, now);
        advance_idle_suspects(&mut self.families, now);
    }

    /// Returns the findings that are not contained first, and the most costly first within each part.
    pub fn list_findings(&self) -> Vec<(ClientPattern, &Finding)> {
        let with_findings = |suspect: &Suspect| suspect.detector.has_findings();
        let clients = self.clients.iter().filter(|(_, suspect)| with_findings(suspect));
        let clients = clients.map(|(key, suspect)| (ClientPattern::from_subject(Subject::from_key(key)), suspect));
        let families = self.families.iter().filter(|(_, suspect)| with_findings(suspect));
        let suspects = clients.chain(families.map(|(family, suspect)| (family.clone(), suspect)));
        let mut findings = Vec::from_iter(suspects.flat_map(|(pattern, suspect)| {
            suspect.detector.iter_findings().map(move |finding| (pattern.clone(), finding))
        }));
        // The cost is reduced to its order of magnitude, so that the order is stable between refreshes.
        findings.sort_by_cached_key(|(pattern, finding)| {
            let cost_magnitude = finding.evidence.estimate_broker_percentage().log10().floor() as i8;
            (finding.contained_by.is_some(), std::cmp::Reverse(cost_magnitude), finding.kind, pattern.clone())
        });
        findings
    }
}

/// Returns true if the suspect named `key` has a finding.
fn evaluate_sample<K: Clone + Eq + std::hash::Hash>(
    suspects: &mut HashMap<K, Suspect>,
    key: &K,
    sample: &ActivityRates,
    causes: &[ThrottleCause],
    now: Instant,
) -> bool {
    if suspects.len() < MAX_SUSPECTS && FindingKind::ALL.iter().any(|kind| kind.is_shown_by(sample)) {
        suspects.entry(key.clone()).or_default();
    }
    let Some(suspect) = suspects.get_mut(key) else { return false };
    suspect.has_sample = true;
    suspect.detector.add_sample(sample, causes, now);
    suspect.detector.has_findings()
}

fn advance_idle_suspects<K>(suspects: &mut HashMap<K, Suspect>, now: Instant) {
    let is_full = suspects.len() >= MAX_SUSPECTS;
    suspects.retain(|_, Suspect { detector, has_sample }| {
        if !std::mem::take(has_sample) {
            detector.add_sample(&ActivityRates::default(), &[], now);
        }
        if is_full { detector.has_findings() || detector.has_shown_behavior() } else { !detector.is_clear() }
    });
}
