//! The planner's view of one instance.

use std::net::SocketAddr;
use std::time::Instant;

use rouse_shared::config::ReleaseId;
use rouse_shared::link::Endpoint;
use rouse_shared::name::InstanceId;

use super::ledger::Ledger;
use crate::planner::model::{InstanceState, Obstacle, Placement};

/// Whether an instance's processes are running. It is in routing only while there is no pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    None,
    /// With the first snapshot that is known to leave it out.
    Announced(Option<u64>),
    Frozen,
}

#[derive(Debug)]
pub struct Instance {
    pub id: InstanceId,
    /// Its id on the link.
    pub known_as: InstanceId,
    pub ledger: Ledger,
    pub release: ReleaseId,
    pub state: InstanceState,
    /// When it entered that state.
    pub since: Instant,
    /// Known once it is launched; a fixed port is known before.
    pub address: Option<SocketAddr>,
    pub port: Option<u16>,
    pub pid: Option<i32>,
    pub placement: Option<Box<Placement>>,
    pub ordinal: Option<u32>,
    /// Only while it is starting.
    pub obstacle: Option<Box<Obstacle>>,
    pub http2: bool,
    /// Ready, but out of routing until it is needed.
    pub is_spare: bool,
    /// It is not stopped before this.
    pub kept_until: Option<Instant>,
    pub pause: Pause,
    /// Whether any proxy may ever have been told of it.
    pub exposed: bool,
    /// It became ready and has not failed, so it can be put back while it drains.
    pub sound: bool,
    /// The service's last failure is this instance's.
    pub blamed: bool,
    /// While draining: the first snapshot that is known to leave it out.
    pub left_out_of: Option<u64>,
}

impl Instance {
    pub fn starting(id: InstanceId, release: ReleaseId, port: Option<u16>, now: Instant) -> Self {
        Self {
            id,
            known_as: id,
            ledger: Ledger::default(),
            release,
            state: InstanceState::Starting,
            since: now,
            address: None,
            port,
            pid: None,
            placement: None,
            ordinal: None,
            obstacle: None,
            http2: false,
            is_spare: false,
            kept_until: None,
            pause: Pause::None,
            exposed: false,
            sound: false,
            blamed: false,
            left_out_of: None,
        }
    }

    pub fn enter(&mut self, state: InstanceState, now: Instant) {
        self.state = state;
        self.since = now;
        self.left_out_of = None;
        self.obstacle = None;
        match state {
            InstanceState::Starting => self.sound = false,
            InstanceState::Ready => {
                self.exposed = true;
                self.sound = true;
            }
            InstanceState::Draining | InstanceState::Stopping => {}
        }
    }

    /// Takes it out for good, though nothing is wrong with it.
    pub fn retire(&mut self, now: Instant) {
        if self.is_up() {
            self.enter(InstanceState::Draining, now);
        }
        self.sound = false;
    }

    pub fn is_starting(&self) -> bool {
        self.state == InstanceState::Starting
    }

    /// Starting, with nothing in its way.
    pub fn is_underway(&self) -> bool {
        self.is_starting() && self.obstacle.is_none()
    }

    pub fn is_hopeless(&self) -> bool {
        self.obstacle.as_ref().is_some_and(|obstacle| obstacle.is_hopeless)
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

    /// Serving, or about to.
    pub fn is_up(&self) -> bool {
        self.is_starting() || self.is_ready()
    }

    pub fn can_return(&self) -> bool {
        self.state == InstanceState::Draining && self.sound
    }

    pub fn endpoint(&self) -> Option<Endpoint> {
        let address = self.address.filter(|_| self.is_in_service() && self.pause == Pause::None)?;
        Some(Endpoint { instance: self.known_as, address, http2: self.http2 })
    }
}
