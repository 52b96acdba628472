//! This reads and writes the body of an HTTP/2 stream, with a client or with an instance.

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};

use crate::message::{Fields, Piece};
use crate::transport::ReadError;

pub struct Http2Body {
    /// This is gone once nothing more is to be taken from it. Dropping it frees whatever else the peer sends.
    stream: Option<RecvStream>,
    /// Frames are copied here as they come, since `h2` spends far more on a small one than its size.
    /// The window is opened only when they are read, so this holds one window at most.
    received: BytesMut,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Ended,
    Broken,
}

impl Http2Body {
    pub fn new(stream: RecvStream) -> Self {
        let (stream, state) = match stream.is_end_stream() {
            true => (None, State::Ended),
            false => (Some(stream), State::Open),
        };
        Self { stream, received: BytesMut::new(), state }
    }

    /// Says whether the peer has sent all of the body.
    pub fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    pub fn is_broken(&self) -> bool {
        self.state == State::Broken
    }

    /// Takes in the frames that have come. This is for the times when the body is not being read.
    pub fn receive(&mut self, cx: &mut Context<'_>) {
        while self.state == State::Open
            && let Some(stream) = &mut self.stream
            && let Poll::Ready(data) = stream.poll_data(cx)
        {
            match data {
                Some(Ok(data)) => self.received.extend_from_slice(&data),
                Some(Err(_)) => self.state = State::Broken,
                None => self.state = State::Ended,
            }
        }
    }

    /// What came before a reset is read before the error.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        self.receive(cx);
        let mut piece = Piece { is_last: self.has_ended(), ..Piece::default() };
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(piece.is_last.then_some(piece).ok_or(ReadError::Broken));
        };
        match self.state {
            State::Open if self.received.is_empty() => return Poll::Pending,
            State::Broken if self.received.is_empty() => {
                return Poll::Ready(Err(ReadError::Broken));
            }
            State::Open | State::Broken => {}
            State::Ended => {
                let trailers = ready!(stream.poll_trailers(cx)).or(Err(ReadError::Broken))?;
                piece.trailers = trailers.map(|map| Box::new(Fields::from(&map)));
            }
        }
        piece.data = std::mem::take(&mut self.received).freeze();
        if !piece.data.is_empty() {
            // This fails only for a stream that has been reset, which the next read shows.
            let _ = stream.flow_control().release_capacity(piece.data.len());
        }
        Poll::Ready(Ok(piece))
    }

    /// Throws away what has come, and whatever follows.
    pub fn discard(&mut self) {
        self.stream = None;
        self.received = BytesMut::new();
    }
}

/// Queues a piece whether or not the peer's window has room for it. It fails if the stream has been reset.
pub fn send_piece(stream: &mut SendStream<Bytes>, piece: Piece) -> io::Result<()> {
    let Piece { data, is_last, trailers } = piece;
    let ends_with_data = is_last && trailers.is_none();
    if !data.is_empty() || ends_with_data {
        stream.send_data(data, ends_with_data).or(Err(ErrorKind::ConnectionReset))?;
    }
    if let Some(trailers) = trailers {
        stream.send_trailers(trailers.to_header_map()).or(Err(ErrorKind::ConnectionReset))?;
    }
    Ok(())
}
