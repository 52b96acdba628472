//! This counts the proxies beside this controller, which decide whether it stops its instances when
//! it exits.

use std::time::Duration;

use rouse_shared::link::Up;
use tokio::sync::watch;
use tokio::time::sleep;

/// A proxy takes at most this long to connect again, or to say that it was told to stop too.
const RECONNECT_TIME: Duration = Duration::from_millis(250);

/// This says what becomes of local instances when the controller exits.
#[derive(Clone, Copy, PartialEq)]
pub enum ExitPlan {
    /// A proxy is still serving from them, and the next controller will adopt them.
    LeaveInstances,
    StopInstances,
}

#[derive(Clone, Default)]
pub struct LocalProxies(watch::Sender<ProxyCounts>);

#[derive(Default)]
struct ProxyCounts {
    all: u32,
    draining: u32,
}

/// The proxy is counted until this is dropped.
pub struct LocalProxy {
    count: watch::Sender<ProxyCounts>,
    is_draining: bool,
    is_gone: bool,
}

impl LocalProxies {
    pub fn register(&self, is_draining: bool) -> LocalProxy {
        self.0.send_modify(|count| {
            count.all += 1;
            count.draining += u32::from(is_draining);
        });
        LocalProxy { count: self.0.clone(), is_draining, is_gone: false }
    }

    /// Waits until a controller that has been told to stop may exit. It stays while its proxies
    /// drain, because their held requests still need waking.
    pub async fn wait_for_exit(&self) -> ExitPlan {
        let mut one = self.0.subscribe();
        let mut other = self.0.subscribe();
        let still_serving = async {
            sleep(RECONNECT_TIME).await;
            drop(other.wait_for(|count| count.all > count.draining).await);
        };
        tokio::select! {
            biased;
            () = async { drop(one.wait_for(|count| count.all == 0).await) } => ExitPlan::StopInstances,
            () = still_serving => ExitPlan::LeaveInstances,
        }
    }
}

impl LocalProxy {
    pub fn on_message(&mut self, message: &Up) {
        self.is_gone |= *message == Up::Gone;
        if *message == Up::Draining && !self.is_draining {
            self.is_draining = true;
            self.count.send_modify(|count| count.draining += 1);
        }
    }

    /// A proxy that has not exited counts until it has had time to come back.
    pub async fn on_disconnect(self) {
        if !self.is_gone {
            sleep(RECONNECT_TIME).await;
        }
    }
}

impl Drop for LocalProxy {
    fn drop(&mut self) {
        self.count.send_modify(|count| {
            count.all -= 1;
            count.draining -= u32::from(self.is_draining);
        });
    }
}
