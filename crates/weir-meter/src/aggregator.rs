//! Drains the counters into totals for metrics, recent rates for the status, and a usage table for storage.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use enum_map::EnumMap;
use weir_quota::{Direction, QuotaSubject, Quotas};

use crate::activity::{Activity, ActivityCounts, RequestKind};
use crate::activity_rates::{ActivityRates, RecentActivity};
use crate::activity_recorder::MAX_SHORT_CONNECTION_TICKS;
use crate::counter_rate::Tick;
use crate::counters::{CounterKind, CounterValues, Counters};
use crate::findings::{ClientPattern, FindingTable};
use crate::flow::ActiveFlow;
use crate::index::CounterIndex;
use crate::limits::LimitTable;
use crate::rates::{Presence, RecentRates};
use crate::stored_activity::StoredActivity;
use crate::subject::{Subject, SubjectKind, new_key_buffer};
use crate::usage_table::{UsageTable, UsageTotals};

/// Subjects with dedicated Prometheus series, per [`SubjectKind`]. The rest are counted under `<other>`.
pub(crate) const MAX_SERIES: usize = 1000;
/// After this many idle ticks, a subject with no connection is evicted. One with a connection loses its series if
/// [`MAX_SERIES`] is reached.
const MAX_IDLE_TICKS: u32 = 600;

/// A client with fewer requests and connections per second is not listed.
const MIN_ACTIVE_RATE: f32 = 0.01;

type CounterTotals = EnumMap<Direction, CounterValues>;

#[derive(Debug, Default)]
pub struct UsageAggregator {
    rows: Vec<SubjectRow>,
    pub limits: LimitTable,
    pub findings: FindingTable,
    /// Totals of subjects without dedicated series, keyed by [`Subject::get_overflow_subject`].
    overflow_totals: HashMap<Box<[u8]>, CounterTotals>,
    series_counts: EnumMap<SubjectKind, usize>,
    /// Unsaved usage of evicted rows.
    evicted_usage: UsageTable,
    last_tick_at: Option<Instant>,
    /// That of the rules at the last tick.
    generation: u64,
}

/// The recent activity of one client, or of a family of short-lived clients.
#[derive(Debug)]
pub struct ActiveClient<'a> {
    pub user: Cow<'a, str>,
    pub client_id: Cow<'a, str>,
    pub tenant: &'a str,
    pub activity: Cow<'a, ActivityRates>,
}

#[derive(Debug)]
struct SubjectRow {
    counters: Arc<Counters>,
    rates: EnumMap<Direction, Option<Box<RecentRates>>>,
    activity: Option<Box<RecentActivity>>,
    /// `Some` while the subject has dedicated series.
    totals: Option<Box<CounterTotals>>,
    unsaved_usage: UsageTotals,
    idle_ticks: u32,
    /// The consecutive ticks at which the client had a connection.
    connected_ticks: u32,
}

impl UsageAggregator {
    pub(crate) fn collect_counters(&mut self, index: &CounterIndex) {
        let mut rows = std::mem::take(&mut self.rows);
        rows.extend(index.take_new_counters().into_iter().map(SubjectRow::new));
        rows.iter_mut().for_each(|row| self.drain_counters(row));
        self.rows = rows;
    }

    /// Advances the rates by one tick and evicts idle rows.
    pub(crate) fn update_rates(&mut self, index: &CounterIndex, quotas: &Quotas, now: Instant) {
        let elapsed = self.last_tick_at.replace(now).map_or(Duration::from_secs(1), |previous| now - previous);
        let tick = Tick::new(now, elapsed.max(Duration::from_millis(1)));
        self.collect_counters(index);
        let generation = quotas.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.rows.iter().for_each(|row| row.track_connection_limits(quotas));
        }
        self.limits.sample_buckets(quotas, tick.elapsed, now);

        let (mut rows, is_near_capacity) = (std::mem::take(&mut self.rows), index.is_near_capacity());
        rows.retain_mut(|row| {
            let presence = row.update_presence();
            row.update_rates(presence, quotas, tick);
            row.update_activity(&mut self.findings, presence, tick);
            let kind = row.counters.decode_subject().kind();
            // Rows with series are not evicted early, so that name churn does not cause series churn.
            let max_idle_ticks = if is_near_capacity[kind] && row.totals.is_none() { 1 } else { MAX_IDLE_TICKS };
            let is_stale = row.idle_ticks > max_idle_ticks;
            let is_evicted =
                is_stale && row.unsaved_usage == UsageTotals::default() && index.remove_if_unused(&row.counters);
            if is_evicted {
                self.drain_counters(row);
                self.evicted_usage.add_usage_by_key(Arc::clone(&row.counters.key), row.unsaved_usage);
            }
            if (is_evicted || (is_stale && self.series_counts[kind] == MAX_SERIES)) && row.totals.take().is_some() {
                self.series_counts[kind] -= 1;
            }
            !is_evicted
        });
        self.rows = rows;
        self.findings.finish_tick(now);
    }

    pub(crate) fn take_usage_table(&mut self, index: &CounterIndex) -> UsageTable {
        self.collect_counters(index);
        let mut table = std::mem::take(&mut self.evicted_usage);
        for row in &mut self.rows {
            table.add_usage_by_key(Arc::clone(&row.counters.key), std::mem::take(&mut row.unsaved_usage));
        }
        table
    }

    pub fn iter_flows(&self) -> impl Iterator<Item = ActiveFlow<'_>> {
        self.rows.iter().flat_map(|row| {
            row.counters.iter_flows().filter_map(|(direction, counters)| {
                let rates = row.rates[direction].as_deref().filter(|rates| rates.is_active())?;
                Some(ActiveFlow { direction, key: &row.counters.key, counters, rates })
            })
        })
    }

    /// Short-lived clients of one family are summed, because each of them alone has done little.
    pub fn list_active_clients(&self) -> Vec<ActiveClient<'_>> {
        let (mut clients, mut family_indices) = (Vec::<ActiveClient>::new(), HashMap::new());
        for row in &self.rows {
            let (subject, Some(recent)) = (row.counters.decode_subject(), &row.activity) else { continue };
            let Subject::Client { user, client_id, tenant } = subject else { continue };
            let is_short_lived =
                row.counters.activity.is_new() || recent.average.open_connections[RequestKind::Other] == 0;
            let family = is_short_lived.then(|| ClientPattern::from_family(subject, false)).flatten();
            let activity = match family {
                Some(_) if recent.is_idle() => continue,
                Some(family) => {
                    let index = *family_indices.entry((family.clone(), tenant)).or_insert(clients.len());
                    if let Some(client) = clients.get_mut(index) {
                        (client.user, client.client_id) = (family.user.into(), family.client_id.into());
                        client.activity.to_mut().add_client(&recent.average);
                        continue;
                    }
                    Cow::Borrowed(&recent.average)
                }
                None => Cow::Owned(recent.estimate_rates(EnumMap::from_fn(|direction| {
                    row.rates[direction].as_ref().map_or(0.0, |rates| rates.get_rate(CounterKind::Bytes))
                }))),
            };
            clients.push(ActiveClient { user: user.into(), client_id: client_id.into(), tenant, activity });
        }
        clients.retain(|ActiveClient { activity, .. }| {
            activity.sum_request_rates() + activity.rates[Activity::Connections] >= MIN_ACTIVE_RATE
        });
        clients
    }

    /// Yields the totals of each subject that has series, including the overflow subjects.
    pub(crate) fn iter_totals(&self) -> impl Iterator<Item = (Subject<'_>, &CounterTotals)> {
        let dedicated = self.rows.iter().filter_map(|row| Some((&row.counters.key[..], row.totals.as_deref()?)));
        let overflow = self.overflow_totals.iter().map(|(key, totals)| (&key[..], totals));
        dedicated.chain(overflow).map(|(key, totals)| (Subject::from_key(key), totals))
    }

    fn drain_counters(&mut self, row: &mut SubjectRow) {
        let activity = row.counters.activity.take_counts();
        if activity != ActivityCounts::default() {
            row.idle_ticks = 0;
            row.unsaved_usage.activity += StoredActivity::from_counts(&activity);
            row.activity.get_or_insert_default().add_counts(&activity, &row.counters.activity);
        }
        for (direction, flow) in Arc::clone(&row.counters).iter_flows() {
            let values = flow.take_values();
            if values == CounterValues::default() {
                continue;
            }
            row.idle_ticks = 0;
            row.unsaved_usage += UsageTotals::from_counters(direction, &values);
            row.rates[direction].get_or_insert_default().add_values(values, flow);
            if row.counters.decode_subject().kind() == SubjectKind::Client {
                row.activity.get_or_insert_default().add_bytes(direction, values[CounterKind::Bytes]);
            }
            self.limits.attribute_throttling(flow, &values);
            for (kind, total) in &mut self.get_totals_mut(row)[direction] {
                *total = total.saturating_add(values[kind]);
            }
        }
    }

    /// Assigns `row` dedicated series if there is capacity, and otherwise returns its overflow subject's totals.
    fn get_totals_mut<'a>(&'a mut self, row: &'a mut SubjectRow) -> &'a mut CounterTotals {
        let subject = row.counters.decode_subject();
        let series_count = &mut self.series_counts[subject.kind()];
        if row.totals.is_none() && *series_count < MAX_SERIES && subject.get_fallback_subject().is_some() {
            *series_count += 1;
            row.totals = Some(Box::default());
        }
        row.totals.as_deref_mut().unwrap_or_else(|| {
            let key = subject.get_overflow_subject().encode_key(&mut new_key_buffer()).into();
            self.overflow_totals.entry(key).or_default()
        })
    }
}

impl SubjectRow {
    fn new(counters: Arc<Counters>) -> Self {
        let (rates, activity, totals, unsaved_usage) = Default::default();
        Self { counters, rates, activity, totals, unsaved_usage, idle_ticks: 0, connected_ticks: 0 }
    }

    fn count_open_connections(&self) -> u32 {
        self.counters.activity.open_connections[RequestKind::Other].load(Relaxed)
    }

    fn track_connection_limits(&self, quotas: &Quotas) {
        if let Subject::Client { user, client_id, .. } = self.counters.decode_subject()
            && self.count_open_connections() > 0
        {
            quotas.track_connection_limits(QuotaSubject::Client { user, client_id: client_id.as_bytes() });
        }
    }

    fn update_presence(&mut self) -> Presence {
        if self.count_open_connections() > 0 || self.counters.decode_subject().kind() == SubjectKind::Topic {
            self.connected_ticks = self.connected_ticks.saturating_add(1);
            Presence::Connected
        } else if std::mem::take(&mut self.connected_ticks) > MAX_SHORT_CONNECTION_TICKS {
            Presence::Stopped
        } else {
            Presence::Disconnected
        }
    }

    fn update_activity(&mut self, findings: &mut FindingTable, presence: Presence, tick: Tick) {
        self.counters.activity.tick.fetch_add(1, Relaxed);
        let Some(activity) = &mut self.activity else { return };
        let was_idle = activity.is_idle();
        let sample = activity.advance_tick(&self.counters.activity, presence, tick);
        let has_finding = !was_idle && findings.add_client(&self.counters, &sample, tick.now);
        self.unsaved_usage.activity.has_finding |= has_finding && sample.sum_request_rates() > 0.0;
        self.activity.take_if(|activity| activity.is_empty());
    }

    fn update_rates(&mut self, presence: Presence, quotas: &Quotas, tick: Tick) {
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        for (direction, flow) in self.counters.iter_flows() {
            flow.topics.lock().advance_tick();
            let entry = &mut self.rates[direction];
            entry.iter_mut().for_each(|rates| rates.advance_tick(flow, presence, quotas, tick));
            entry.take_if(|rates| rates.is_empty());
        }
    }
}
