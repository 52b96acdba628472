//! HTTP/2 connections: chosen in the TLS handshake, or in cleartext and with prior knowledge.

mod plain;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use pingora::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp};
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora::server::ShutdownWatch;
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use crate::lane::Outcome;
use crate::listener::{KEEP_ALIVE, ListenerContext};
use crate::policy::context::RequestContext;
use crate::progress::Step;
use crate::request::Peer;
use crate::{clock, forward, lane};
use plain::Plain;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const MAX_STREAMS: u32 = 256;
/// The most that a held request's body takes in memory.
const STREAM_WINDOW_BYTES: u32 = 128 * 1024;
/// A connection may reset this many streams, and after those 100 a second.
const RESETS_AT_ONCE: u64 = 500;
const MICROS_PER_RESET: u64 = 10_000;
/// How long a client with no streams gets to acknowledge a shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

struct Connection {
    entrance: Arc<ListenerContext>,
    peer: Peer,
    options: HttpServerOptions,
    streams: TaskTracker,
    /// In [`clock`] microseconds.
    used_at: AtomicU64,
    /// When its resets so far will no longer count.
    forgiven_at: AtomicU64,
    /// It has had too many, and may start no further stream.
    is_unwelcome: SetOnce<()>,
}

pub async fn serve(
    stream: Stream,
    entrance: &Arc<ListenerContext>,
    peer: Peer,
    shutdown: &ShutdownWatch,
) {
    let mut options = HttpServerOptions::default();
    options.h2c = true;
    let connection = Arc::new(Connection {
        entrance: entrance.clone(),
        peer,
        options,
        streams: TaskTracker::new(),
        used_at: clock::now().into(),
        forgiven_at: 0.into(),
        is_unwelcome: SetOnce::new(),
    });
    let (send_away, leaving) = watch::channel(false);
    let drained = async {
        tokio::select! {
            () = async { drop(shutdown.clone().wait_for(|&draining| draining).await) } => {}
            _ = connection.is_unwelcome.wait() => {}
        }
        send_away.send_replace(true);
        connection.streams.close();
        loop {
            connection.streams.wait().await;
            sleep(FAREWELL).await;
            if connection.streams.is_empty() {
                break;
            }
        }
    };
    tokio::select! {
        _ = connection.process_new(stream, &leaving) => {}
        () = drained => {}
        () = connection.idle() => {}
    }
}

impl Connection {
    /// Pingora's own idle timeout sets a timer for every stream, and starts a thread that ticks for ever.
    async fn idle(&self) {
        let deadline = || clock::instant(self.used_at.load(Relaxed)) + KEEP_ALIVE;
        while deadline() > Instant::now() || !self.streams.is_empty() {
            sleep_until(deadline().max(Instant::now() + FAREWELL)).await;
        }
    }

    /// Says whether the stream got its whole response.
    async fn serve(&self, mut stream: ServerSession, shutdown: &ShutdownWatch) -> bool {
        let ListenerContext { gateway, door, has_lane, proxy, .. } = &*self.entrance;
        let (mut passage, mut timer) =
            (RequestContext::new(gateway, *door), pin!(sleep(KEEP_ALIVE)));
        stream.set_write_timeout(Some(gateway.stall_timeout()));
        if *has_lane
            && let Some((mut front, request)) = Plain::admit(&mut stream, &mut passage, &self.peer)
        {
            match lane::serve(&mut passage, request, &mut front, timer.as_mut()).await {
                Outcome::Answered => return true,
                Outcome::Cut => return false,
                Outcome::HandOver => {}
            }
        }
        let progress = Arc::default();
        Box::pin(forward::request(proxy, stream, passage, &self.peer, &progress, timer, shutdown))
            .await;
        progress.reached(Step::Complete)
    }

    /// A reset frees a stream's place at once, so the limit on streams alone does not bound the work.
    fn note_reset(&self, now: u64) {
        self.forgiven_at.fetch_max(now, Relaxed);
        if self.forgiven_at.fetch_add(MICROS_PER_RESET, Relaxed)
            >= now + RESETS_AT_ONCE * MICROS_PER_RESET
        {
            let _ = self.is_unwelcome.set(());
        }
    }
}

#[async_trait]
impl HttpServerApp for Connection {
    /// Dropping a stream that has not ended resets it, which is how a deadline cuts one.
    async fn process_new_http(
        self: &Arc<Self>,
        stream: ServerSession,
        shutdown: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let _open = (!self.is_unwelcome.initialized()).then(|| self.streams.token())?;
        let (is_whole, now) = (self.serve(stream, shutdown).await, clock::now());
        self.used_at.store(now, Relaxed);
        if !is_whole {
            self.note_reset(now);
        }
        None
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }

    /// The connection's window covers every stream's, so held requests cannot stall the others.
    fn h2_options(&self) -> Option<H2Options> {
        let mut options = default_h2_options();
        options
            .max_concurrent_streams(MAX_STREAMS)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS);
        Some(options)
    }
}
