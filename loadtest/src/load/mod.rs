//! This sends requests, and checks the status and the length of every response.

mod connection;
pub mod grpc;
pub mod http2;
pub mod tls;

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio_rustls::rustls::ClientConfig;

use crate::report::Sample;
use connection::{ClientConnection, Reply};

/// An open loop sends what has come due this often.
const TICK: Duration = Duration::from_micros(200);
const TIMER: Token = Token(usize::MAX);
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Load {
    /// These are sent in turn. One that says `Connection: close` is followed by a new connection.
    pub requests: Vec<Vec<u8>>,
    pub connections: usize,
    /// This many requests are sent per second, whether or not earlier ones have been answered.
    /// Without it, each connection sends its next request when it has an answer.
    pub rate: Option<f64>,
    /// Every response must have this status, but for 429s if `may_be_busy`.
    pub status: u16,
    pub length: usize,
    pub may_be_busy: bool,
    /// Each connection is a WebSocket, and the requests are messages that it echoes.
    pub is_websocket: bool,
    pub tls: Option<Arc<ClientConfig>>,
}

/// These are a load's connections, which are open and have sent nothing.
pub struct Clients<'a> {
    load: &'a Load,
    address: SocketAddr,
    poll: Poll,
    connections: Vec<ClientConnection>,
}

#[derive(Default)]
pub struct LoadResult {
    /// This counts all requests, with those that were answered 429 and those that were held.
    pub requests: f64,
    pub busy: f64,
    pub held: f64,
    pub seconds: f64,
    /// An open loop measures these for the requests that were not answered 429, from when each was
    /// due rather than sent.
    pub latencies_ms: Sample,
}

impl Load {
    pub fn of(request: impl Into<Vec<u8>>, length: usize) -> Self {
        Self {
            requests: vec![request.into()],
            connections: 64,
            rate: None,
            status: 200,
            length,
            may_be_busy: false,
            is_websocket: false,
            tls: None,
        }
    }

    /// Fails if any response is not as expected.
    pub fn run(&self, address: SocketAddr, seconds: f64) -> Result<LoadResult> {
        self.connect(address)?.run(seconds)
    }

    pub fn connect(&self, address: SocketAddr) -> Result<Clients<'_>> {
        let poll = Poll::new()?;
        let open = |number| ClientConnection::open(address, self, poll.registry(), Token(number));
        let connections = (0..self.connections).map(open).collect::<Result<_>>()?;
        Ok(Clients { load: self, address, poll, connections })
    }

    /// Counts a response, and says whether its request was served.
    fn count(&self, reply: &Reply, outcome: &mut LoadResult) -> Result<bool> {
        let found = (reply.status, reply.length);
        let is_busy = self.may_be_busy && reply.status == 429;
        ensure!(
            is_busy || found == (self.status, self.length),
            "a response's status and length were {found:?}"
        );
        outcome.requests += 1.0;
        outcome.busy += f64::from(is_busy);
        outcome.held += f64::from(reply.was_held);
        Ok(!is_busy)
    }
}

impl Clients<'_> {
    /// Fails if any response is not as expected.
    pub fn run(self, seconds: f64) -> Result<LoadResult> {
        let Self { load, address, mut poll, mut connections } = self;
        let mut free: Vec<usize> = (0..load.connections).collect();
        let mut events = Events::with_capacity(1024);
        let mut scratch = vec![0; 256 * 1024];
        let mut outcome = LoadResult::default();
        let mut latencies = Vec::new();
        let mut sent = 0;
        let began = Instant::now();
        let timer = load.rate.map(|_| ticker(&poll)).transpose()?;
        loop {
            let mut is_over = false;
            while let Some(&number) = free.last() {
                let due = load.rate.map_or_else(
                    || began.elapsed(),
                    |rate| TICK.mul_f64((sent as f64 / rate / TICK.as_secs_f64()).ceil()),
                );
                is_over = due.as_secs_f64() >= seconds;
                if is_over || due > began.elapsed() {
                    break;
                }
                connections[number].send(
                    &load.requests[sent % load.requests.len()],
                    began + due,
                    poll.registry(),
                )?;
                free.pop();
                sent += 1;
            }
            if is_over && free.len() == load.connections {
                break;
            }
            ensure!(
                began.elapsed().as_secs_f64() < seconds + TIMEOUT.as_secs_f64(),
                "requests went unanswered"
            );
            poll.poll(&mut events, Some(TIMEOUT))?;
            for event in &events {
                let Token(number) = event.token();
                if let Some(timer) = timer.as_ref().filter(|_| event.token() == TIMER) {
                    let _ = rustix::io::read(timer, &mut [0; 8]);
                    continue;
                }
                if event.is_writable() {
                    connections[number].resume(poll.registry())?;
                }
                if let Some(reply) =
                    connections[number].receive(&mut scratch, event.is_read_closed())?
                {
                    if load.count(&reply, &mut outcome)? && load.rate.is_some() {
                        latencies.push(reply.due.elapsed().as_secs_f64() * 1e3);
                    }
                    if reply.closes {
                        connections[number] =
                            ClientConnection::open(address, load, poll.registry(), Token(number))?;
                    }
                    free.push(number);
                }
            }
        }
        Ok(LoadResult {
            seconds: began.elapsed().as_secs_f64(),
            latencies_ms: latencies.into_iter().collect(),
            ..outcome
        })
    }
}

impl LoadResult {
    pub fn per_second(&self) -> f64 {
        self.requests / self.seconds
    }
}

fn ticker(poll: &Poll) -> Result<OwnedFd> {
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
    let tick = TICK.try_into()?;
    timerfd_settime(
        &timer,
        TimerfdTimerFlags::empty(),
        &Itimerspec { it_interval: tick, it_value: tick },
    )?;
    poll.registry().register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)?;
    Ok(timer)
}
