//! Discards a rejected Produce request, and builds an error response for each of its partitions.

use std::sync::Arc;

use weir_wire::WireError;
use weir_wire::produce::{ProducePrefix, ProduceRejection};

use super::ordering::SequenceGapTracker;
use crate::close::CloseReason;
use crate::connection::account::Account;
use crate::connection::context::HandlerContext;
use crate::connection::decision::{Decision, Request};

pub(super) struct Rejection {
    /// The length of the part before the topic array, until it has been discarded.
    prefix_length: usize,
    builder: ProduceRejection,
    account: Arc<Account>,
}

impl Rejection {
    pub fn new(request: Request, prefix: ProducePrefix, account: Arc<Account>, message: String) -> Self {
        let builder = ProduceRejection::new(request.meta, request.length - prefix.topics_offset, message);
        Self { prefix_length: prefix.topics_offset, builder, account }
    }

    pub fn consume_input(&mut self, input: &mut [u8]) -> Result<Decision, WireError> {
        // The prefix has been parsed, so the first `input` contains all of it.
        let prefix_length = std::mem::take(&mut self.prefix_length);
        let length = match self.builder.consume_input(&mut input[prefix_length..]) {
            Err(WireError::TooLarge { .. }) => return Ok(Decision::Abort(CloseReason::ProduceExpired)),
            consumed => prefix_length + consumed?,
        };
        Ok(if length == 0 { Decision::NeedMore } else { Decision::Discard { length } })
    }

    /// Whether the whole request has been discarded.
    pub fn is_complete(&self) -> bool {
        self.prefix_length == 0 && self.builder.is_complete()
    }

    pub fn memory_bytes(&self) -> usize {
        self.builder.memory_bytes()
    }

    /// Closes the connection if the request's version is too old for a response to be encoded.
    pub fn into_response(self, gaps: &mut SequenceGapTracker, context: &mut HandlerContext) -> Decision {
        let throttle_time = context.issue_throttle_time(&self.account, true);
        gaps.record_rejection(self.builder.sequences(), context.now + throttle_time);
        self.builder
            .into_response(throttle_time)
            .map_or(Decision::Drain(CloseReason::ProduceExpired), Decision::respond)
    }
}
