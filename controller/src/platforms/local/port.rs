//! This chooses a port that will still be free when the program gets round to binding it. Whoever
//! took it first would pass the probe, and be sent the service's requests.

use std::io;
use std::iter::repeat_with;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

use parking_lot::Mutex;
use tokio::net::TcpSocket;

/// These are above the ports that Linux hands to sockets which ask for any, and are assigned to no
/// protocol.
const QUIET_PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// This is held while a port is bound, and while a child is forked. A child has a copy of every open
/// socket until it runs its program, which could make another program's `bind` fail.
pub static BINDING: Mutex<()> = Mutex::new(());

/// No Rouse on this machine will give the port to another instance until this is dropped.
pub struct PortReservation {
    pub address: SocketAddr,
    /// This is a name in the abstract namespace, which the kernel keeps unique and frees at exit.
    _claim: UnixDatagram,
}

impl PortReservation {
    pub fn any() -> Result<Self, String> {
        let _binding = BINDING.lock();
        // Without SO_REUSEADDR, which the program may not set either.
        let bind = |port| {
            let socket = TcpSocket::new_v4()?;
            socket.bind(loopback(port))?;
            socket.local_addr()
        };
        // Claimed before it is tried: trying a promised port could make its program's bind fail.
        let quiet = || {
            Self::claim(fastrand::u16(QUIET_PORTS))
                .and_then(|reserved| bind(reserved.address.port()).map(|_| reserved))
        };
        let kernels_choice = || Self::claim(bind(0)?.port());
        (repeat_with(quiet).take(50).chain(repeat_with(kernels_choice).take(50)))
            .find_map(Result::ok)
            .ok_or("no loopback port is free".into())
    }

    pub fn fixed(port: u16) -> Result<Self, String> {
        let _binding = BINDING.lock();
        Self::claim(port)
            .and_then(|reserved| TcpListener::bind(reserved.address).map(|_| reserved))
            .map_err(|_| {
                format!(
                    "local_port {port} is not free; stop the program that has it, or choose another"
                )
            })
    }

    /// Reserves a port that an instance already has.
    pub fn claim(port: u16) -> io::Result<Self> {
        let name = net::SocketAddr::from_abstract_name(format!("rouse-port-{port}"))?;
        Ok(Self { address: loopback(port), _claim: UnixDatagram::bind_addr(&name)? })
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_promised_but_not_yet_bound_is_given_to_nobody_else() {
        let promised: Vec<PortReservation> =
            (0..300).map(|_| PortReservation::any().unwrap()).collect();
        let ports: std::collections::HashSet<u16> =
            promised.iter().map(|reservation| reservation.address.port()).collect();
        assert_eq!(ports.len(), 300);
        assert!(PortReservation::fixed(promised[0].address.port()).is_err());
    }
}
