//! These are connections that take time, and can be cut off.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};

use crate::process::{Watched, delay};

/// This is more than any exchange needs, so the length of a message never changes when it arrives.
const BUFFER_BYTES: usize = 1 << 20;

/// Connections that pass a switch carry nothing while it is off. What was sent meanwhile arrives
/// afterwards, as it does over TCP.
#[derive(Clone, Default)]
pub struct Switch(Arc<Watched<u32>>);

impl Switch {
    pub async fn turn_off_for(&self, length: std::time::Duration) {
        self.0.change(|outages| *outages += 1);
        tokio::time::sleep(length).await;
        self.0.change(|outages| *outages -= 1);
    }

    pub fn is_on(&self) -> bool {
        self.0.read(|outages| *outages == 0)
    }

    pub async fn until_on(&self) {
        self.0.until(|outages| *outages == 0).await;
    }
}

/// Returns the two ends of a connection through these switches.
pub fn connect(most_delay_millis: u64, switches: Vec<Switch>) -> (DuplexStream, DuplexStream) {
    let (near, near_wire) = duplex(BUFFER_BYTES);
    let (far, far_wire) = duplex(BUFFER_BYTES);
    let (from_near, to_near) = split(near_wire);
    let (from_far, to_far) = split(far_wire);
    tokio::task::spawn_local(carry(from_near, to_far, most_delay_millis, switches.clone()));
    tokio::task::spawn_local(carry(from_far, to_near, most_delay_millis, switches));
    (near, far)
}

async fn carry(
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    most_delay_millis: u64,
    switches: Vec<Switch>,
) {
    let mut bytes = Vec::with_capacity(BUFFER_BYTES);
    loop {
        bytes.clear();
        let is_open = matches!(from.read_buf(&mut bytes).await, Ok(1..));
        delay(most_delay_millis).await;
        for switch in &switches {
            switch.until_on().await;
        }
        if !is_open || to.write_all(&bytes).await.is_err() {
            let _ = to.shutdown().await;
            return;
        }
    }
}
