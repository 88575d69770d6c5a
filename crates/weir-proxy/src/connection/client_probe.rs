//! Finds out whether a client has closed its socket, by sending it the first byte of its next response early.

use weir_wire::WireError;

use super::decision::Step;

/// The first byte of a response under 16 MiB is zero, so it can be sent before the response exists.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ClientProbe {
    #[default]
    Inactive,
    Queued,
    Sent,
}

impl ClientProbe {
    pub fn is_active(self) -> bool {
        self != Self::Inactive
    }

    pub fn queue_probe(&mut self) {
        *self = Self::Queued;
    }

    #[inline]
    pub fn take_probe(&mut self) -> Option<Step> {
        (*self == Self::Queued).then(|| {
            *self = Self::Sent;
            Step::insert(vec![0])
        })
    }

    /// Removes the first byte of the output of `step`, if a probe has already sent it.
    #[inline]
    pub fn strip_probe_byte(&mut self, step: Step, input: &[u8]) -> Result<Step, WireError> {
        let output = match &step {
            _ if *self == Self::Inactive => &[],
            Step::Forward(count) => &input[..*count],
            Step::Replace { bytes, .. } => &bytes[..],
            Step::NeedMore | Step::Hold => &[],
        };
        match output {
            [] => Ok(step),
            [0, remainder @ ..] => {
                *self = Self::Inactive;
                Ok(Step::Replace { consumed: step.consumed_bytes(), bytes: remainder.to_vec() })
            }
            _ => Err(WireError::Malformed("a Produce response is over 16 MiB")),
        }
    }
}
