//! This runs blocking work away from the driver's thread.

use std::sync::Arc;

use tokio::sync::Mutex;

/// Runs work that may block, as anything that touches a disk may, on a thread of its own.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}

/// A queue runs blocking work one piece at a time, even if whoever asked has stopped waiting.
#[derive(Clone, Default)]
pub struct BlockingQueue(Arc<Mutex<()>>);

impl BlockingQueue {
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let turn = self.0.clone().lock_owned().await;
        unblock(move || {
            let _turn = turn;
            work()
        })
        .await
    }
}
