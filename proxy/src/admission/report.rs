//! This tells the link which services have something to report, so that it never looks at the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rouse_shared::name::InstanceId;
use tokio::sync::mpsc;

use super::load::Integral;
use super::service::Service;
use super::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex};

/// The channel is unbounded in type only: a service is in it at most once for each trigger.
pub type ReportRequests = mpsc::UnboundedSender<(ReportTrigger, Arc<Service>)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReportTrigger {
    /// The controller is waiting for this, or should be acting on it.
    Now,
    /// This can wait for the next periodic report.
    Soon,
}

/// This is what has happened to a service since its last report.
pub(super) struct Unreported {
    report_requests: ReportRequests,
    is_requested: [AtomicBool; 2],
    /// The last request ended then. It is 0 if none has.
    pub ended: AtomicU64,
    pub ended_count: AtomicU32,
    pub refused: Mutex<Vec<InstanceId>>,
    /// These are the last report's reading of the integral, and its number of requests if any was
    /// held.
    pub integral: Mutex<Integral>,
    pub told_while_holding: AtomicU32,
    /// A report has told of held requests, and none has yet told that they are all over.
    pub owes_all_clear: AtomicBool,
}

impl Unreported {
    pub fn new(report_requests: ReportRequests) -> Self {
        Self {
            report_requests,
            is_requested: Default::default(),
            ended: AtomicU64::new(0),
            ended_count: AtomicU32::new(0),
            refused: Mutex::default(),
            integral: Mutex::default(),
            told_while_holding: AtomicU32::new(0),
            owes_all_clear: AtomicBool::new(false),
        }
    }

    pub fn request_report(&self, trigger: ReportTrigger, service: &Arc<Service>) {
        let is_requested = &self.is_requested[trigger as usize];
        if !is_requested.load(SeqCst) && !is_requested.swap(true, SeqCst) {
            // Fails only when the process is exiting.
            let _ = self.report_requests.send((trigger, service.clone()));
        }
    }

    /// This must be called before reading the service, so that a change during the reading asks for
    /// another report.
    pub fn begin_report(&self, trigger: ReportTrigger) {
        self.is_requested[trigger as usize].store(false, SeqCst);
    }
}
