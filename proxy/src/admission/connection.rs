//! This is the place of a TCP connection. It counts against the same limits as a request, for as long as it is open,
//! but it keeps its service awake only while it is in use.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::permit::Permit;
use super::service::Service;
use crate::clock;

#[must_use]
pub struct ConnectionPermit {
    pub permit: Permit,
    /// The connection keeps its service awake even in silence.
    is_working: bool,
    /// This is dropped after the permit, so that no report takes a connection that is ending for a request.
    _counted: CountedConnection,
}

struct CountedConnection(Arc<Service>);

impl ConnectionPermit {
    /// A connection begins by working, since it needs an instance.
    pub fn new(mut permit: Permit) -> Self {
        permit.is_end_activity = false;
        let service = permit.service.clone();
        service.working.fetch_add(1, SeqCst);
        service.connections.fetch_add(1, SeqCst);
        Self { permit, is_working: true, _counted: CountedConnection(service) }
    }

    /// Starts the service's idle period again, as the end of a request does.
    pub fn note_activity(&self, at: u64) {
        self.permit.service.unreported.ended.store(at, SeqCst);
    }

    pub fn set_working(&mut self, is_working: bool) {
        let working = &self.permit.service.working;
        match (std::mem::replace(&mut self.is_working, is_working), is_working) {
            (false, true) => {
                working.fetch_add(1, SeqCst);
            }
            (true, false) => {
                // In this order, every report shows the one or the other.
                self.note_activity(clock::now());
                working.fetch_sub(1, SeqCst);
            }
            _ => {}
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.set_working(false);
    }
}

impl Drop for CountedConnection {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, SeqCst);
    }
}
