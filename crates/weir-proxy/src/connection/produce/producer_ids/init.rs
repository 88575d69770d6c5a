//! InitProducerId requests. Only the response shows whether a request created a producer id, so its charge is reserved
//! until then.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_quota::{Budget, Reservation};
use weir_wire::WireError;
use weir_wire::header::{RequestHeader, RequestMeta};
use weir_wire::produce::{InitProducerIdPrefix, IssuedProducerId, RetryPolicy};

use super::tracker::{IdTracker, count_new_id};
use crate::cluster::ClusterContext;
use crate::cluster::producer_ids::{IdKey, IdStatus};
use crate::connection::account::Account;
use crate::connection::context::HandlerContext;
use crate::connection::decision::{Decision, Request};
use crate::connection::throttle::{Admission, AdmissionRequest, Throttle};

#[derive(Default)]
pub(super) struct InitRequests {
    /// The current request, if `producer_id_rate` has admitted it and another limit holds it.
    admitted: Option<Box<InitRequest>>,
    /// In request order. The pipeline bounds its length.
    in_flight: VecDeque<InitRequest>,
}

struct InitRequest {
    account: Arc<Account>,
    limits: Option<Arc<Account>>,
    transactional_key: Option<IdKey>,
    payment: Payment,
}

enum Payment {
    /// No enforced rule applies, or the request is an established producer's epoch bump.
    Free,
    Reserved(Reservation),
    /// A known transactional id. It is charged if the broker has expired it.
    IfNew,
    /// The same for an unknown transactional id that has passed a debt.
    Probe,
}

impl InitRequests {
    /// Returns `None` if the request is admitted. [`Self::record_decision`] must then be called.
    pub fn admit_request(
        &mut self,
        request: Request,
        frame: &[u8],
        account: &Arc<Account>,
        carries_records: bool,
        tracker: &mut IdTracker,
        context: &mut HandlerContext,
    ) -> Result<Option<Decision>, WireError> {
        if self.admitted.is_some() {
            return Ok(None);
        }
        let (ids, now) = (&context.info.cluster.producer_ids, context.now);
        let prefix = InitProducerIdPrefix::parse(&RequestHeader::parse(frame)?, frame)?;
        let transactional_key = (!prefix.transactional_id.is_empty())
            .then(|| ids.registry.compute_key(account.principal, prefix.transactional_id));
        let limits = tracker.limits.clone();
        limits.iter().for_each(|limits| context.record_wait(limits));

        let payment = match limits.as_ref().and_then(|limits| Some((limits, limits.budget.as_ref()?))) {
            None => Payment::Free,
            Some(_) if transactional_key.is_some_and(|key| ids.registry.has_transactional_id(key)) => Payment::IfNew,
            Some(_) if prefix.is_epoch_bump && tracker.try_claim(context) => Payment::Free,
            Some((limits, budget)) => match reserve_id(budget, request, carries_records, context) {
                Admission::Admitted(reservation) => Payment::Reserved(reservation),
                _ if transactional_key.is_some() && ids.allowances.get_allowance(budget, now).try_start_probe(now) => {
                    Payment::Probe
                }
                Admission::Wait => return Ok(Some(Decision::Hold)),
                Admission::Expired => {
                    limits.usage.add_refusal();
                    let response = InitProducerIdPrefix::encode_retriable_error(request.meta)?;
                    return Ok(Some(Decision::Respond { length: request.length, response }));
                }
            },
        };
        self.admitted =
            Some(Box::new(InitRequest { account: Arc::clone(account), limits, transactional_key, payment }));
        Ok(None)
    }

    pub fn record_decision(&mut self, decision: &Decision) {
        let request = self.admitted.take_if(|_| decision.consumes_request());
        self.in_flight.extend(request.filter(|_| matches!(decision, Decision::Forward { .. })).map(|request| *request));
    }

    pub fn handle_response(
        &mut self,
        meta: RequestMeta,
        frame: &[u8],
        cluster: &ClusterContext,
        throttle: &mut Throttle,
        now: Instant,
    ) {
        let Some(InitRequest { account, limits, transactional_key, payment }) = self.in_flight.pop_front() else {
            return;
        };
        self.in_flight.shrink_to(2 * self.in_flight.len());
        let Ok(issued) = IssuedProducerId::parse(meta, frame) else { return };
        let (ids, is_new) = (&cluster.producer_ids, issued.is_some_and(|issued| issued.is_new));
        let is_charged = is_new && !matches!(payment, Payment::Free);
        if let Some(budget) = limits.as_ref().and_then(|limits| limits.budget.as_ref()) {
            match payment {
                Payment::Reserved(reservation) if is_new => reservation.settle_bytes(0, now),
                Payment::Reserved(reservation) => reservation.refund_cost(),
                Payment::IfNew | Payment::Probe if is_new => drop(budget.force_admit(0, now)),
                Payment::Probe => ids.allowances.get_allowance(budget, now).finish_probe(now),
                Payment::IfNew | Payment::Free => {}
            }
            if is_charged && cluster.quotas.is_in_fleet() {
                ids.allowances.get_allowance(budget, now).record_issued_id();
            }
        }
        let Some(IssuedProducerId { id, .. }) = issued else { return };
        let status = if is_charged { IdStatus::Issued } else { IdStatus::InUse };
        ids.registry.insert_id(ids.registry.compute_key(account.principal, id), status);
        transactional_key.into_iter().for_each(|key| ids.registry.insert_transactional_id(key));
        if is_new {
            count_new_id(&account, limits.as_deref(), throttle, now);
        }
    }
}

fn reserve_id(budget: &Budget, request: Request, carries_records: bool, context: &mut HandlerContext) -> Admission {
    let ((budget, cost), deadline) =
        (budget.with_refundable_cost(), compute_deadline(request, carries_records, context));
    context.throttle.admit_request(AdmissionRequest::new(&budget, cost, Some(deadline)), context.now).map(
        |mut reservation| {
            // The charge stands if the connection closes before the response.
            reservation.spend_bytes(cost);
            reservation
        },
    )
}

/// A hold delays every later request on the connection, so it is short unless the producer has the connection to itself.
fn compute_deadline(request: Request, carries_records: bool, context: &mut HandlerContext) -> Instant {
    let timing = context.get_timing();
    let is_shared = carries_records || timing.carries_heartbeats || context.is_blocking_next_request(request);
    let max_hold = match context.throttle.retry_policy() {
        _ if is_shared => MAX_SHARED_HOLD,
        RetryPolicy::UnlimitedCount => MAX_HOLD,
        RetryPolicy::Unknown => MAX_HOLD_WITH_FEW_RETRIES,
    };
    let deadline = timing.sent_at + max_hold;
    let deadline = timing.session.map_or(deadline, |session| deadline.min(session.hold_deadline));
    deadline.max(timing.held_since + MIN_HOLD)
}

/// franz-go waits 10 s for the response.
const MAX_HOLD: Duration = Duration::from_secs(5);
/// kafkajs retries five times. It waits 30 s for each response, as sarama and kafka-python do.
const MAX_HOLD_WITH_FEW_RETRIES: Duration = Duration::from_secs(20);
const MAX_SHARED_HOLD: Duration = Duration::from_millis(100);
/// Keeps a client that retries without a backoff from spinning.
const MIN_HOLD: Duration = Duration::from_millis(2);
