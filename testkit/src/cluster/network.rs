//! This is the pod network, for the tests that need addresses which the API server takes as endpoints.
//!
//! Each pod has a network namespace of its own. They are joined by a bridge in one more namespace, to which the machine
//! has a link too, and nothing is routed anywhere else. A namespace lasts as long as the process that holds it, and that
//! ends with this one.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::process::{program, skip};

/// RFC 2544 sets 198.18.0.0/15 aside for tests. It is cut into blocks of this prefix, one for each cluster.
const PREFIX: u8 = 20;
const BLOCKS: u16 = 32;

pub struct Network {
    hub: Namespace,
    block: u16,
    last_host: AtomicU16,
}

/// This is one pod's namespace.
pub struct PodLink {
    namespace: Namespace,
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
}

struct Namespace(Child);

impl Network {
    /// Returns `None` without the programs or the right. In CI that is a failure.
    pub fn new() -> Option<Self> {
        ["ip", "unshare", "nsenter"].into_iter().try_for_each(|name| program(name).map(drop))?;
        if !rustix::process::geteuid().is_root() {
            assert!(std::env::var_os("CI").is_none(), "the pod network needs root");
            skip("the pod network needs root");
            return None;
        }
        let hub = Namespace::new();
        // A link's name can be had only once, so taking it takes the block.
        let take = |block: &u16| {
            ip(
                None,
                &format!(
                    "link add rouse-test{block} type veth peer name machine netns {}",
                    hub.pid()
                ),
            )
            .is_ok()
        };
        let block = (0..BLOCKS).find(take).unwrap_or_else(|| panic!("no link can be made"));
        hub.ip("link add name hub type bridge mcast_snooping 0\nlink set hub up\nlink set machine master hub up");
        ip(None, &format!("link set rouse-test{block} up")).unwrap();
        let network = Self { hub, block, last_host: AtomicU16::new(0) };
        // The first address is the one that the machine connects from.
        network.add_machine_address();
        Some(network)
    }

    /// Returns an address of the machine's that pods can reach, and that nothing else uses.
    pub fn add_machine_address(&self) -> IpAddr {
        let (ipv4, ipv6) = self.next_addresses();
        let link = format!("dev rouse-test{}", self.block);
        ip(
            None,
            &format!("address add {ipv4}/{PREFIX} {link}\naddress add {ipv6}/64 {link} nodad"),
        )
        .unwrap();
        ipv4
    }

    pub fn add_pod(&self) -> PodLink {
        let (ipv4, ipv6) = self.next_addresses();
        let namespace = Namespace::new();
        let pid = namespace.pid();
        self.hub.ip(&format!("link add pod{pid} type veth peer name eth0 netns {pid}\nlink set pod{pid} master hub up"));
        namespace.ip(&format!(
            "link set lo up\naddress add {ipv4}/{PREFIX} dev eth0\naddress add {ipv6}/64 dev eth0 nodad\nlink set eth0 up"
        ));
        PodLink { namespace, ipv4, ipv6 }
    }

    fn next_addresses(&self) -> (IpAddr, IpAddr) {
        let host = self.last_host.fetch_add(1, Relaxed) + 1;
        let first =
            Ipv4Addr::new(198, 18, 0, 0).to_bits() + (u32::from(self.block) << (32 - PREFIX));
        let ipv6 = Ipv6Addr::new(0xfd72, 0x6f75, 0x7365, self.block, 0, 0, 0, host);
        (Ipv4Addr::from_bits(first + u32::from(host)).into(), ipv6.into())
    }
}

impl PodLink {
    /// Returns the words that run a program in the pod.
    pub fn enter(&self) -> [String; 3] {
        ["nsenter".into(), format!("--target={}", self.namespace.pid()), "--net".into()]
    }

    /// A pod that is cut off still gets packets, but none of its own leave it, and so its callers hear nothing.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        let verb = if is_cut_off { "add" } else { "delete" };
        self.namespace.ip(&format!("rule {verb} ipproto tcp blackhole"));
    }
}

impl Namespace {
    fn new() -> Self {
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "sh", "-c", "echo; read -r line"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut holder = holder.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "no network namespace can be made");
        Self(holder)
    }

    fn pid(&self) -> u32 {
        self.0.id()
    }

    fn ip(&self, lines: &str) {
        ip(Some(self.pid()), lines).unwrap();
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs each line as arguments of `ip`, in the namespace of that process or else in the machine's.
fn ip(holder: Option<u32>, lines: &str) -> Result<(), String> {
    let mut command = Command::new(if holder.is_some() { "nsenter" } else { "ip" });
    if let Some(pid) = holder {
        command.args([&format!("--target={pid}"), "--net", "ip"]);
    }
    let mut child =
        command.args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{lines}").unwrap();
    let output = child.wait_with_output().unwrap();
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}
