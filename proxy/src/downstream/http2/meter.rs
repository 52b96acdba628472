//! This watches an HTTP/2 connection's socket for what the `h2` crate does not tell: that a head is
//! unfinished, and how many frames it has had to store.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use crate::transport::GatheringSocket;

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;
/// After this many frames the connection yields, so that its streams can take what has come for them.
const FRAMES_PER_TURN: usize = 256;

pub struct MeteredReader {
    pub socket: GatheringSocket,
    pub meter: Arc<Mutex<Meter>>,
}

pub struct Meter {
    /// This many frames have been read since the connection's task last began its turn.
    pub frames_this_turn: usize,
    pub heads_begun: usize,
    /// This changes whenever a whole head, or a whole frame of another kind, has come.
    pub units_finished: usize,
    header: [u8; FRAME_HEADER_BYTES],
    header_filled: usize,
    payload_left: usize,
    /// The frame whose payload is being read belongs to a head.
    is_in_head: bool,
    /// The latest frame of a head has said that another follows.
    expects_continuation: bool,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            frames_this_turn: 0,
            heads_begun: 0,
            units_finished: 0,
            header: [0; FRAME_HEADER_BYTES],
            header_filled: 0,
            payload_left: PREFACE_BYTES,
            is_in_head: false,
            expects_continuation: false,
        }
    }

    /// Says whether the client is in the middle of a head, or of what may turn out to be one.
    pub fn has_unfinished_head(&self) -> bool {
        self.expects_continuation || self.is_in_head || self.header_filled > 0
    }

    /// Says whether that head takes more than one frame, in which case a part of it is already decoded.
    pub fn has_large_unfinished_head(&self) -> bool {
        self.expects_continuation || (self.is_in_head && self.header[3] == CONTINUATION)
    }

    fn scan(&mut self, mut bytes: &[u8]) {
        while let [first, rest @ ..] = bytes {
            if self.payload_left > 0 {
                let count = self.payload_left.min(bytes.len());
                self.payload_left -= count;
                bytes = &bytes[count..];
            } else {
                self.header[self.header_filled] = *first;
                self.header_filled += 1;
                bytes = rest;
                if self.header_filled < FRAME_HEADER_BYTES {
                    continue;
                }
                self.begin_frame();
            }
            if self.payload_left == 0 {
                self.is_in_head = false;
                self.units_finished += usize::from(!self.expects_continuation);
            }
        }
    }

    fn begin_frame(&mut self) {
        let [high, middle, low, kind, flags, ..] = self.header;
        self.header_filled = 0;
        self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
        self.is_in_head = matches!(kind, HEADERS | CONTINUATION);
        self.expects_continuation = self.is_in_head && flags & END_HEADERS == 0;
        self.frames_this_turn += 1;
        self.heads_begun += usize::from(kind == HEADERS);
    }
}

impl AsyncRead for MeteredReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.meter.lock().frames_this_turn >= FRAMES_PER_TURN {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.meter.lock().scan(&buffer.filled()[start..]);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_is_unfinished_from_its_first_byte_to_its_last_and_a_body_never_is() {
        let frame = |kind, flags| [0, 0, 2, kind, flags, 0, 0, 0, 1, 7, 7];
        let mut meter = Meter::new();
        meter.scan(&[0; PREFACE_BYTES]);
        let head = [frame(HEADERS, 0), frame(CONTINUATION, END_HEADERS)].concat();
        for (byte, count) in head.iter().zip(1..) {
            assert_eq!(meter.units_finished, 1);
            meter.scan(&[*byte]);
            assert_eq!(meter.has_unfinished_head(), count < head.len());
        }
        meter.scan(&frame(0, 0)[..10]);
        assert!(!meter.has_unfinished_head() && !meter.has_large_unfinished_head());
        assert_eq!((meter.heads_begun, meter.frames_this_turn, meter.units_finished), (1, 3, 2));
    }
}
