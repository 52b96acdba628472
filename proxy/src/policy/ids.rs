//! This says what a request is known by, in logs and traces on either side of the gateway.

use compact_str::CompactString;

use super::Peer;
use crate::message::Fields;
use crate::telemetry::trace::{self, Tracer};

pub const REQUEST_ID: &str = "X-Request-Id";
const MAX_ID_BYTES: usize = 128;

#[derive(Default)]
pub struct RequestIds {
    pub request_id: CompactString,
    /// Without a trace, the caller's trace headers are passed on as they are.
    pub trace: Option<Box<trace::Context>>,
}

impl RequestIds {
    pub fn of(fields: &Fields, peer: &Peer, tracer: Option<&Tracer>) -> Self {
        let given = fields.only_value(REQUEST_ID).filter(|id| peer.is_trusted && is_plain(id));
        let random = fastrand::u64(..);
        let fresh: [u8; 16] =
            std::array::from_fn(|index| b"0123456789abcdef"[(random >> (4 * index)) as usize & 15]);
        let trace = tracer.and_then(|tracer| {
            let parent = fields.only_value(trace::PARENT);
            trace::Context::of(parent, peer.is_trusted, tracer.sample_ratio)
        });
        Self {
            request_id: CompactString::from_utf8(given.unwrap_or(&fresh)).unwrap_or_default(),
            trace: trace.map(Box::new),
        }
    }

    /// Removes the client's headers that give way to those which [`Self::add_to`] adds.
    pub fn remove_replaced(&self, fields: &mut Fields) {
        fields.remove(&[REQUEST_ID]);
        match &self.trace {
            Some(trace) if trace.parent.is_some() => fields.remove(&[trace::PARENT]),
            Some(_) => fields.remove(&[trace::PARENT, trace::STATE]),
            None => {}
        }
    }

    pub fn add_to(&self, fields: &mut Fields) {
        fields.push(REQUEST_ID, &self.request_id);
        if let Some(trace) = &self.trace {
            fields.push(trace::PARENT, trace.header());
        }
    }
}

fn is_plain(id: &[u8]) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=+/@".contains(byte))
}
