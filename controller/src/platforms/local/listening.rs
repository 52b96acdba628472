//! This finds out where a program listens, when that is not where it was told to.

use std::collections::HashSet;
use std::future::pending;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};
use tokio::time::{Instant, sleep};

use super::tree::{ProcessTable, ProcessTree};
use crate::platform::probe::Probe;
use crate::task::unblock;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Listing sockets is slow, so it is first done this late, and then ever more rarely.
const FIRST_LOOK: Duration = Duration::from_secs(1);

/// Returns the address if the program listens only on `::1`, as one does that resolves `localhost` to that.
/// Meanwhile `report` is told if it listens on some other port.
pub async fn until_on_ipv6(
    tree: &ProcessTree,
    expected: SocketAddr,
    report: impl Fn(String),
) -> SocketAddr {
    let ipv6 = SocketAddr::from((Ipv6Addr::LOCALHOST, expected.port()));
    let began = Instant::now();
    let mut next_look = FIRST_LOOK;
    let mut is_anothers = false;
    loop {
        sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        let is_open = !is_anothers && Probe::of_port(ipv6).ask(LONGEST_PAUSE).await.is_ok();
        if !is_open && began.elapsed() < next_look {
            continue;
        }
        next_look = FIRST_LOOK.max(began.elapsed() * 3 / 2);
        let tree = tree.clone();
        let addresses = unblock(move || addresses(&tree)).await;
        let serves = |wanted: SocketAddr| {
            addresses.iter().any(|address| {
                let is_any_address =
                    address.ip().is_unspecified() && address.is_ipv4() == wanted.is_ipv4();
                *address == wanted || (is_any_address && address.port() == wanted.port())
            })
        };
        if serves(ipv6) && Probe::of_port(expected).ask(LONGEST_PAUSE).await.is_err() {
            return ipv6;
        } else if serves(expected) || serves(ipv6) {
            return pending().await;
        } else if let Some(address) = addresses.iter().min_by_key(|address| address.port()) {
            report(describe(*address, expected));
        }
        is_anothers |= is_open;
    }
}

fn describe(found: SocketAddr, expected: SocketAddr) -> String {
    let port = found.port();
    if port == expected.port() {
        format!("listens on {found}, which is not loopback; have it listen on $HOST")
    } else {
        format!(
            "listens on port {port} and not on {}; have it listen on $PORT, or set local_port = {port}",
            expected.port()
        )
    }
}

fn addresses(tree: &ProcessTree) -> Vec<SocketAddr> {
    let table = ProcessTable::read();
    let members = tree.members(&table);
    let descriptors =
        members.iter().flat_map(|stat| Process::new(stat.pid)?.fd()).flatten().flatten();
    let sockets: HashSet<u64> = descriptors
        .filter_map(|descriptor| match descriptor.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        })
        .collect();
    if sockets.is_empty() {
        return Vec::new();
    }
    let all = procfs::net::tcp().into_iter().chain(procfs::net::tcp6()).flatten();
    let own =
        all.filter(|socket| socket.state == TcpState::Listen && sockets.contains(&socket.inode));
    own.map(|socket| {
        SocketAddr::new(socket.local_address.ip().to_canonical(), socket.local_address.port())
    })
    .collect()
}
