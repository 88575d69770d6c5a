//! Limits offset commits without a backlog.
//!
//! A member's heartbeats wait behind its commits, and an asynchronous committer does not slow down when they are held.
//! So a commit that must wait is taken from the stream, and the commits behind it are merged into it. The broker
//! receives the newest offset of each partition, and each commit gets the broker's result for its partitions.

use std::sync::Arc;
use std::time::Instant;

use weir_quota::Reservation;
use weir_wire::activity::ClientSoftware;
use weir_wire::commit_batch::{CommitBatch, MAX_COMMIT_BYTES};
use weir_wire::header::RequestHeader;
use weir_wire::membership::GroupRequest;
use weir_wire::{ApiKey, WireError, frame};

use crate::connection::account::Account;
use crate::connection::context::HandlerContext;
use crate::connection::decision::{Decision, Request};
use crate::connection::internal::InternalKind;
use crate::connection::throttle::{Admission, AdmissionRequest, OnExpiry};

/// A batch with this many bytes of responses, for about 20,000 commits, is sent without waiting for quota.
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// The libraries that queue further requests, heartbeats included, while 100 or 5 are in flight. With more commits
/// than this waiting, the superseded ones fail so that the queue drains. These libraries do not retry an asynchronous
/// commit. Others do, and a retry would overwrite a newer offset.
const MAX_WAITING_COMMITS: [(&[u8], u8); 2] = [(b"apache-kafka-java", 90), (b"kafka-python", 3)];

#[derive(Default)]
pub(in crate::connection) struct CommitMerger {
    pending: Option<Box<PendingCommit>>,
    max_waiting_count: Option<u8>,
}

/// The client's other requests wait until the broker has responded to the batch.
struct PendingCommit {
    batch: CommitBatch,
    stage: Stage,
}

enum Stage {
    Merging,
    /// No further commit can arrive.
    InputEnded,
    Sent(Option<Reservation>),
}

/// What the client has sent behind the batch.
#[derive(PartialEq)]
enum NextRequest {
    Incomplete,
    Merged {
        length: usize,
    },
    /// The member's generation or membership may end with this request, so the batch must reach the broker now.
    MembershipChange,
    Other,
}

impl CommitMerger {
    /// `frame` is an ApiVersions request.
    pub fn record_library(&mut self, header: &RequestHeader, frame: &[u8]) {
        if let Some(software) = ClientSoftware::parse(header, frame) {
            let entry = MAX_WAITING_COMMITS.into_iter().find(|(name, _)| software.name.starts_with(name));
            self.max_waiting_count = entry.map(|(_, count)| count);
        }
    }

    /// Forwards the commit in `frame`, or starts a batch with it.
    pub(super) fn handle_request(
        &mut self,
        request: Request,
        account: &Arc<Account>,
        frame: &[u8],
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        if request.length > MAX_COMMIT_BYTES {
            return Ok(super::admit_by_control_deadline(request, account, context));
        }
        frame::get_complete_prefix(frame, request.length)?;
        if context.throttle.is_holding() {
            return Ok(super::admit_by_control_deadline(request, account, context));
        }
        let deadline = context.get_timing().compute_commit_deadline(false);
        if let Some(decision) = super::admit_request(request, account, deadline, OnExpiry::Expire, context) {
            return Ok(decision);
        }
        let Some(batch) = CommitBatch::parse(frame) else {
            return Ok(super::admit_by_control_deadline(request, account, context));
        };
        self.pending = Some(Box::new(PendingCommit { batch, stage: Stage::Merging }));
        Ok(Decision::Discard { length: request.length })
    }

    /// Call in place of routing the next request, while [`Self::is_pending`] and not [`Self::is_in_flight`].
    pub fn advance_batch(
        &mut self,
        account: &Account,
        input: &[u8],
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        let Some(PendingCommit { batch, stage }) = self.pending.as_deref_mut() else { return Ok(Decision::NeedMore) };
        if self.max_waiting_count.is_some_and(|max_count| batch.waiting_count() > max_count.into()) {
            (1..batch.waiting_count()).for_each(|_| account.usage.add_refusal());
            return Ok(Decision::respond(batch.reject_superseded()?));
        }
        // A closed client's remaining commits are still merged. Any other close discards requests that are unread.
        let is_draining = !context.lifecycle.is_open() && !context.lifecycle.is_client_closed();
        let must_send =
            is_draining || matches!(stage, Stage::InputEnded) || batch.response_bytes() > MAX_RESPONSE_BYTES;
        let next = if must_send || context.pipeline.is_full() { NextRequest::Other } else { merge_next(batch, input) };
        let deadline = match next {
            NextRequest::Merged { length } => return Ok(Decision::Discard { length }),
            NextRequest::Incomplete => context.get_timing().compute_commit_deadline(false),
            NextRequest::Other if !must_send && context.lifecycle.is_open() => {
                context.get_timing().compute_commit_deadline(true)
            }
            NextRequest::Other | NextRequest::MembershipChange => context.now,
        };
        context.record_wait(account);
        let admission = account.budget.as_ref().map(|budget| {
            (budget, context.throttle.admit_request(AdmissionRequest::new(budget, 0, Some(deadline)), context.now))
        });
        *stage = Stage::Sent(match admission {
            Some((_, Admission::Wait)) if next == NextRequest::Incomplete => return Ok(Decision::NeedMore),
            Some((_, Admission::Wait)) => return Ok(Decision::Hold),
            Some((_, Admission::Admitted(reservation))) => Some(reservation),
            Some((budget, Admission::Expired)) => {
                budget.record_uncharged(0);
                None
            }
            None => None,
        });
        context.throttle.finish_request();
        Ok(Decision::send_internal(InternalKind::MergedCommit, batch.encode_request()?))
    }

    /// `frame` is the broker's response to the batch.
    pub fn handle_response(&mut self, frame: &[u8], now: Instant) -> Result<Option<Decision>, WireError> {
        let Some(PendingCommit { batch, stage }) = self.pending.take().map(|pending| *pending) else { return Ok(None) };
        if let Stage::Sent(Some(reservation)) = stage {
            reservation.settle_bytes(frame.len() as u64, now);
        }
        Ok(Some(Decision::respond(batch.into_responses(frame)?)))
    }

    /// Call when the client's stream has ended. Returns true if a batch has yet to be sent, which the next step does.
    pub fn end_input(&mut self) -> bool {
        let unsent = self.pending.as_mut().filter(|pending| matches!(pending.stage, Stage::Merging));
        unsent.map(|pending| pending.stage = Stage::InputEnded).is_some()
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub fn is_in_flight(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| matches!(pending.stage, Stage::Sent(_)))
    }

    pub fn memory_bytes(&self) -> usize {
        self.pending.as_ref().map_or(0, |pending| pending.batch.memory_bytes())
    }

    /// Drops the batch. None of its commits has been acknowledged.
    pub fn abort_batch(&mut self) {
        self.pending = None;
    }
}

fn merge_next(batch: &mut CommitBatch, input: &[u8]) -> NextRequest {
    let mut classify = || -> Result<NextRequest, WireError> {
        let length = frame::parse_request_length(input, MAX_COMMIT_BYTES)?;
        let frame = frame::get_complete_prefix(input, length)?;
        let is_commit = RequestHeader::parse(frame).is_ok_and(|header| header.meta.api() == Some(ApiKey::OffsetCommit));
        Ok(match GroupRequest::parse(frame) {
            _ if is_commit && batch.try_merge(frame) => NextRequest::Merged { length },
            Ok(Some(_)) => NextRequest::MembershipChange,
            _ => NextRequest::Other,
        })
    };
    match classify() {
        Err(WireError::Incomplete) => NextRequest::Incomplete,
        result => result.unwrap_or(NextRequest::Other),
    }
}
