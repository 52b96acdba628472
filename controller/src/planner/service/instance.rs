//! This is the planner's view of one instance.

use std::net::SocketAddr;
use std::time::Instant;

use rouse_shared::config::ReleaseId;
use rouse_shared::link::Endpoint;
use rouse_shared::name::InstanceId;

use super::slot_shares::SlotShares;
use crate::planner::model::{InstanceState, Obstacle, Placement, Severity};

/// This says whether an instance's processes are running. It is in routing only while there is no
/// pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    None,
    /// The instance is about to be frozen. This holds the first snapshot that is known to leave it
    /// out.
    Announced(Option<u64>),
    Frozen,
}

#[derive(Debug)]
pub struct Instance {
    pub id: InstanceId,
    /// This is the instance's id on the link.
    pub known_as: InstanceId,
    pub slot_shares: SlotShares,
    pub release: ReleaseId,
    pub state: InstanceState,
    /// The instance entered its state then.
    pub since: Instant,
    /// The address is known once the instance is launched. A fixed port is known before.
    pub address: Option<SocketAddr>,
    pub port: Option<u16>,
    pub pid: Option<i32>,
    pub placement: Option<Box<Placement>>,
    pub container: Option<Box<str>>,
    pub ordinal: Option<u32>,
    /// An instance has an obstacle only while it is starting.
    pub obstacle: Option<Box<Obstacle>>,
    /// While the instance is starting, this says why it is not yet found ready.
    pub last_probe: Option<String>,
    /// A proxy last reported then that the instance had answered a request well.
    pub answered_at: Option<Instant>,
    pub http2: bool,
    /// The instance is ready, but out of routing until it is needed.
    pub is_spare: bool,
    /// The instance is not stopped before this time.
    pub kept_until: Option<Instant>,
    pub pause: Pause,
    /// Some proxy may have been told of the instance.
    pub was_published: bool,
    /// The instance became ready and has not failed, so it can be put back while it drains.
    pub is_healthy: bool,
    /// The service's last failure is this instance's.
    pub caused_last_failure: bool,
    /// While the instance drains, this is the first snapshot that is known to leave it out.
    pub left_out_of: Option<u64>,
}

impl Instance {
    pub fn starting(id: InstanceId, release: ReleaseId, port: Option<u16>, now: Instant) -> Self {
        Self {
            id,
            known_as: id,
            slot_shares: SlotShares::default(),
            release,
            state: InstanceState::Starting,
            since: now,
            address: None,
            port,
            pid: None,
            placement: None,
            container: None,
            ordinal: None,
            obstacle: None,
            last_probe: None,
            answered_at: None,
            http2: false,
            is_spare: false,
            kept_until: None,
            pause: Pause::None,
            was_published: false,
            is_healthy: false,
            caused_last_failure: false,
            left_out_of: None,
        }
    }

    pub fn enter(&mut self, state: InstanceState, now: Instant) {
        self.state = state;
        self.since = now;
        self.left_out_of = None;
        self.obstacle = None;
        self.last_probe = None;
        match state {
            InstanceState::Starting => self.is_healthy = false,
            InstanceState::Ready => {
                self.was_published = true;
                self.is_healthy = true;
            }
            InstanceState::Draining | InstanceState::Stopping => {}
        }
    }

    /// Takes the instance out for good, though nothing is wrong with it.
    pub fn retire(&mut self, now: Instant) {
        if self.is_up() {
            self.enter(InstanceState::Draining, now);
        }
        self.is_healthy = false;
    }

    pub fn is_starting(&self) -> bool {
        self.state == InstanceState::Starting
    }

    /// Says whether the instance is starting, with nothing in its way.
    pub fn is_underway(&self) -> bool {
        self.is_starting() && self.obstacle.is_none()
    }

    /// Says what is known of a start that is taking too long. Someone else's instance has `advice` of its own.
    pub fn why_not_ready(&self, advice: Option<&str>) -> String {
        const USUAL_ADVICE: &str = "it must listen on $HOST and $PORT, or on its local_port, and pass its healthcheck if it has one";
        match &self.last_probe {
            Some(result) => format!("it {result}"),
            None => advice.unwrap_or(USUAL_ADVICE).into(),
        }
    }

    pub fn is_fatal(&self) -> bool {
        self.obstacle.as_ref().is_some_and(|obstacle| obstacle.severity == Severity::Fatal)
    }

    pub fn is_ready(&self) -> bool {
        self.state == InstanceState::Ready
    }

    pub fn is_frozen(&self) -> bool {
        self.is_ready() && self.pause == Pause::Frozen
    }

    pub fn is_in_service(&self) -> bool {
        self.is_ready() && !self.is_spare
    }

    /// Says whether the instance is serving, or is about to.
    pub fn is_up(&self) -> bool {
        self.is_starting() || self.is_ready()
    }

    pub fn can_return(&self) -> bool {
        self.state == InstanceState::Draining && self.is_healthy
    }

    pub fn endpoint(&self) -> Option<Endpoint> {
        let address =
            self.listens_at().filter(|_| self.is_in_service() && self.pause == Pause::None)?;
        Some(Endpoint { instance: self.known_as, address, http2: self.http2 })
    }

    /// An instance that nothing connects to, such as a queue's worker, has port 0.
    pub fn listens_at(&self) -> Option<SocketAddr> {
        self.address.filter(|address| address.port() != 0)
    }
}
