//! Everything else reaches the driver through its handle.

use rouse_shared::config::{Config, Problem};
use rouse_shared::link::{Down, Hello, Up};
use tokio::sync::{mpsc, oneshot};

use super::{Driver, LinkId};
use crate::allocator::Changes;
use crate::platform::Report;

pub enum DriverInput {
    /// No plan comes between these reports of the platform.
    Reports(Vec<Report>),
    Allocated(Changes),
    Reloaded(Box<Config>),
    /// These say where the files on disk are not the configuration in force.
    ConfigErrors(Vec<Problem>),
    Linked(LinkId, Hello, mpsc::UnboundedSender<Down>),
    Message(LinkId, Up),
    Unlinked(LinkId),
    Question(Box<dyn FnOnce(&mut Driver) + Send>),
}

/// What is sent before the driver runs is kept for it.
#[derive(Clone)]
pub struct DriverHandle(mpsc::UnboundedSender<DriverInput>);

impl DriverHandle {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<DriverInput>) {
        let (sender, inputs) = mpsc::unbounded_channel();
        (Self(sender), inputs)
    }

    /// An input is lost only when the driver has ended.
    pub fn send(&self, input: DriverInput) {
        let _ = self.0.send(input);
    }

    /// Runs `question` on the driver, with everything before it planned and carried out.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.send(DriverInput::Question(Box::new(|driver| {
            let _ = answer.send(question(driver));
        })));
        answered.await.ok()
    }
}
