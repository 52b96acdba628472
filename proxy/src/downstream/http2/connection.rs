//! This is one HTTP/2 connection: its streams as they come, its deadlines, and the memory that it
//! holds.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use h2::server::{Connection, SendResponse};
use h2::{Reason, RecvStream};
use parking_lot::Mutex;
use pingora::protocols::http::v2::server::default_h2_options;
use tokio::io::{Join, join};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, timeout_at};

use super::head::decode_request;
use super::meter::{Meter, MeteredReader};
use super::stream::{Http2Stream, StreamEnd, StreamEvent};
use crate::clock;
use crate::message::RequestHead;
use crate::policy::deadlines::KEEP_ALIVE;
use crate::policy::{Gateway, Peer, Refusal};
use crate::transport::{GatheringSocket, Reservation, Wire};

const MAX_STREAMS: u32 = 256;
/// At most this much of a request's body waits in memory to be read.
const STREAM_WINDOW_BYTES: u32 = 128 * 1024;
/// A connection may have this many streams reset, and after those one per period.
const RESETS_AT_ONCE: u32 = 500;
const RESET_PERIOD: Duration = Duration::from_millis(10);
/// A client with no streams gets this long to acknowledge a GOAWAY.
const CLOSING_GRACE: Duration = Duration::from_secs(1);

/// This covers the `h2` crate's buffers and header tables, and the writes that have been gathered.
const CONNECTION_BYTES: usize = 96 * 1024;
/// The `h2` crate keeps a stream's state, and the room for a frame, in tables that never shrink.
const BYTES_PER_STREAM: usize = 1024;
const BYTES_PER_FRAME: usize = 512;
/// The `h2` crate remembers twice as many streams that were reset as may be open.
const MAX_REMEMBERED_STREAMS: usize = 3 * MAX_STREAMS as usize;
/// This covers a head of 64 KiB, when it is decoded into as many headers as it can hold.
const LARGE_HEAD_BYTES: usize = 384 * 1024;

pub struct Http2Connection {
    gateway: &'static Gateway,
    h2: Connection<Join<MeteredReader, GatheringSocket>, Bytes>,
    socket: GatheringSocket,
    meter: Arc<Mutex<Meter>>,
    events: mpsc::UnboundedReceiver<StreamEvent>,
    event_sender: mpsc::UnboundedSender<StreamEvent>,
    /// These streams wait until all that is queued has been written.
    awaiting_write: Vec<oneshot::Sender<()>>,
    /// Each of these stands for a stream that is whole once all that is queued has been written.
    deliveries: Vec<Reservation>,
    has_unattended_frames: bool,
    accepted_streams: usize,
    /// The stream that was accepted last is the only news since `h2` was polled.
    is_up_to_date: bool,
    open_streams: usize,
    whole_streams: usize,
    /// From then on, the resets so far no longer count against the connection.
    resets_forgiven_at: Instant,
    has_reset_too_many: bool,
    /// Unless it has a stream by then, the connection is sent away, or closed if that has been
    /// done.
    idle_deadline: Instant,
    /// This says which of the meter's units is an unfinished head, and when that must have come.
    head_deadline: Option<(usize, Instant)>,
    /// This future ends when the gateway or the port begins to drain, and is gone once a GOAWAY has been sent.
    drain: Option<BoxFuture<'static, Duration>>,
    session_memory: Reservation,
    head_memory: Reservation,
}

/// This is a stream, with its head or the reason why that cannot be routed.
type Accepted = (Result<Box<RequestHead>, Refusal>, Http2Stream);

impl Http2Connection {
    /// Reserves what a connection needs before it has any streams.
    pub fn reserve(gateway: &'static Gateway) -> Option<Reservation> {
        gateway.memory.sessions.reserve(CONNECTION_BYTES)
    }

    /// The preface and the first request must have come by `deadline`.
    pub async fn handshake(
        Wire { mut socket, unread, .. }: Wire,
        session_memory: Reservation,
        peer: &Peer,
        gateway: &'static Gateway,
        deadline: Instant,
    ) -> Option<Self> {
        socket.unwrap_client();
        let socket = GatheringSocket::new(socket, unread);
        let meter = Arc::new(Mutex::new(Meter::new()));
        let reader = MeteredReader { socket: socket.clone(), meter: meter.clone() };
        // The connection's window covers every stream's, so held requests cannot stall the others.
        let handshake = default_h2_options()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS)
            .handshake(join(reader, socket.clone()));
        // A client may wait for the gateway's settings before it sends the rest of its preface.
        let mut handshake = pin!(handshake);
        let handshake = poll_fn(|cx| {
            let progress = handshake.poll_unpin(cx);
            let _ = socket.poll_send(cx);
            progress
        });
        let (event_sender, events) = mpsc::unbounded_channel();
        Some(Self {
            gateway,
            h2: timeout_at(deadline, handshake).await.ok()?.ok()?,
            socket,
            meter,
            events,
            event_sender,
            awaiting_write: Vec::new(),
            deliveries: Vec::new(),
            has_unattended_frames: false,
            accepted_streams: 0,
            is_up_to_date: false,
            open_streams: 0,
            whole_streams: 0,
            resets_forgiven_at: Instant::now(),
            has_reset_too_many: false,
            idle_deadline: deadline,
            head_deadline: None,
            drain: Some(peer.until_draining(gateway)),
            session_memory,
            head_memory: gateway.memory.heads.reserve_nothing(),
        })
    }

    /// Drives the connection until it has a new stream. Returns nothing when it is over.
    pub async fn accept(&mut self, mut timer: Pin<&mut Sleep>) -> Option<Accepted> {
        poll_fn(|cx| {
            let accepted = self.poll_accept(timer.as_mut(), cx);
            if accepted.is_pending() {
                self.meter.lock().frames_this_turn = 0;
            }
            accepted
        })
        .await
    }

    fn poll_accept(
        &mut self,
        mut timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Accepted>> {
        loop {
            if !std::mem::take(&mut self.is_up_to_date)
                && let Poll::Ready(accepted) = self.poll_frames(cx)
            {
                return Poll::Ready(accepted);
            }
            if self.drain.as_mut().is_some_and(|drain| drain.poll_unpin(cx).is_ready()) {
                self.go_away();
                continue;
            }
            let head_deadline = self.head_deadline.map(|(_, deadline)| deadline);
            let idle_deadline = (self.open_streams == 0).then_some(self.idle_deadline);
            let Some(deadline) = head_deadline.or(idle_deadline) else { return Poll::Pending };
            ready!(clock::poll_until(timer.as_mut(), deadline, cx));
            if head_deadline.is_some() {
                return self.abort(Refusal::HeadTimeout, cx);
            }
            if self.is_going_away() {
                return Poll::Ready(None);
            }
            self.go_away();
        }
    }

    /// Reads and writes all that it can, or until there is a new stream.
    fn poll_frames(&mut self, cx: &mut Context<'_>) -> Poll<Option<Accepted>> {
        loop {
            while let Poll::Ready(Some(event)) = self.events.poll_recv(cx) {
                self.on_event(event);
            }
            let accepted = self.h2.poll_accept(cx);
            match self.socket.poll_send(cx) {
                Poll::Ready(Ok(())) => self.note_all_written(),
                Poll::Ready(Err(_)) => return Poll::Ready(None),
                Poll::Pending => {}
            }
            if let Err(refusal) = self.account() {
                return self.abort(refusal, cx);
            }
            match ready!(accepted) {
                Some(Ok((_, mut respond))) if self.has_reset_too_many => {
                    respond.send_reset(Reason::REFUSED_STREAM);
                }
                Some(Ok((request, respond))) => {
                    return Poll::Ready(Some(self.open_stream(request, respond)));
                }
                None | Some(Err(_)) => return Poll::Ready(None),
            }
        }
    }

    fn open_stream(
        &mut self,
        request: http::Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) -> Accepted {
        self.open_streams += 1;
        self.accepted_streams += 1;
        // `h2` gives out a stream only after it has done all its I/O, and has asked to be woken for more.
        self.is_up_to_date = self.accepted_streams == self.meter.lock().heads_begun;
        let (parts, body) = request.into_parts();
        let method = parts.method.clone();
        let head = decode_request(parts, body.is_end_stream());
        let head = head.map(Box::new).map_err(Refusal::Malformed);
        let stall_timeout = self.gateway.stall_timeout();
        (head, Http2Stream::new(method, body, respond, stall_timeout, self.event_sender.clone()))
    }

    fn on_event(&mut self, event: StreamEvent) {
        match event {
            StreamEvent::Queued(waiter) => self.awaiting_write.push(waiter),
            StreamEvent::HandedOver(reservation) => self.deliveries.push(reservation),
            StreamEvent::Ended(end) => self.end_stream(end),
        }
    }

    fn end_stream(&mut self, end: StreamEnd) {
        let now = Instant::now();
        self.open_streams -= 1;
        self.idle_deadline = now + if self.is_going_away() { CLOSING_GRACE } else { KEEP_ALIVE };
        match end {
            StreamEnd::Whole => self.whole_streams += 1,
            StreamEnd::AnsweredEarly => {}
            StreamEnd::Unattended => self.has_unattended_frames = true,
            StreamEnd::Reset => self.note_reset(now),
        }
    }

    /// A reset frees a stream's place at once, so the limit on streams alone does not bound the work.
    fn note_reset(&mut self, now: Instant) {
        self.awaiting_write.retain(|waiter| !waiter.is_closed());
        self.resets_forgiven_at = self.resets_forgiven_at.max(now) + RESET_PERIOD;
        if self.resets_forgiven_at > now + RESET_PERIOD * RESETS_AT_ONCE {
            self.has_reset_too_many = true;
            self.go_away();
        }
    }

    /// Accounts for what has just been read and written. The error is why the connection cannot be
    /// kept.
    fn account(&mut self) -> Result<(), Refusal> {
        let meter = self.meter.lock();
        if !meter.has_unfinished_head() {
            self.head_deadline = None;
        } else if self.head_deadline.is_none_or(|(unit, _)| unit != meter.units_finished) {
            let deadline = Instant::now() + self.gateway.head_timeout();
            self.head_deadline = Some((meter.units_finished, deadline));
        }
        if !meter.has_large_unfinished_head() {
            self.head_memory.clear();
        } else if !self.head_memory.grow_to(LARGE_HEAD_BYTES) {
            return Err(Refusal::TooManyHeads);
        }
        let streams = meter.heads_begun.saturating_sub(self.whole_streams);
        let bytes = CONNECTION_BYTES
            + streams.min(MAX_REMEMBERED_STREAMS) * BYTES_PER_STREAM
            + meter.frames_this_turn * BYTES_PER_FRAME;
        let is_covered = !self.has_unattended_frames && self.session_memory.grow_to(bytes);
        is_covered.then_some(()).ok_or(Refusal::TooManyConnections)
    }

    fn note_all_written(&mut self) {
        self.has_unattended_frames = false;
        for waiter in self.awaiting_write.drain(..) {
            let _ = waiter.send(());
        }
        while self.deliveries.pop().is_some() {
            self.end_stream(StreamEnd::Whole);
        }
    }

    fn is_going_away(&self) -> bool {
        self.drain.is_none()
    }

    /// Asks the client to open no more streams. Those that it has go on.
    fn go_away(&mut self) {
        if self.drain.take().is_some() {
            self.h2.graceful_shutdown();
            self.idle_deadline = Instant::now() + CLOSING_GRACE;
        }
    }

    /// Ends the connection with all its streams, and tells the client if that takes no waiting.
    fn abort(&mut self, refusal: Refusal, cx: &mut Context<'_>) -> Poll<Option<Accepted>> {
        self.gateway.count_refusal(None, refusal);
        self.h2.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        let _ = self.h2.poll_closed(cx);
        Poll::Ready(None)
    }
}
