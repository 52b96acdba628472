//! A platform reaches the driver through its inbox.

use std::sync::Arc;

use crate::planner::Event;
use crate::pools::PoolReport;

pub enum Report {
    Event(Event),
    Pool(PoolReport),
}

/// Reports arrive in the order in which they were sent, and are lost only once the driver has ended.
#[derive(Clone)]
pub struct Inbox(Arc<dyn Fn(Vec<Report>) + Send + Sync>);

impl Inbox {
    pub fn new(deliver: impl Fn(Vec<Report>) + Send + Sync + 'static) -> Self {
        Self(Arc::new(deliver))
    }

    pub fn send(&self, report: impl Into<Report>) {
        self.send_all([report]);
    }

    /// No plan comes between these reports.
    pub fn send_all(&self, reports: impl IntoIterator<Item = impl Into<Report>>) {
        let batch: Vec<Report> = reports.into_iter().map(Into::into).collect();
        if !batch.is_empty() {
            (self.0)(batch);
        }
    }
}

impl From<Event> for Report {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

impl From<PoolReport> for Report {
    fn from(report: PoolReport) -> Self {
        Self::Pool(report)
    }
}
