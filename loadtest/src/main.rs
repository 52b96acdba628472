//! This measures Rouse beside its peers, in the same run, and prints the results as Markdown.
//!
//! All load goes to loopback, and every benchmark ends by itself.

mod bare;
mod capacity;
mod chart;
mod crowd;
mod docker;
mod fleet;
mod freeze;
mod grpc;
mod idle;
mod kubernetes;
mod latency;
mod load;
mod machine;
mod namespaces;
mod peers;
mod pools;
mod prewarm;
mod program;
mod report;
mod routes;
mod stack;
mod steady;
mod step;
mod streams;
mod takeover;
mod testbed;
mod threads;
mod traffic;
mod wake;
mod warm;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use traffic::Traffic;

#[derive(Parser)]
struct Args {
    /// Which benchmarks to run; all but `steady` if none is named
    benchmarks: Vec<Benchmark>,
    #[command(flatten)]
    effort: Effort,
    /// Only these kinds of traffic in the warm benchmark
    #[arg(long, value_delimiter = ',')]
    traffic: Vec<Traffic>,
    /// Draw the warm benchmark's results into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Compare with this other build of Rouse in the routes benchmark
    #[arg(long, value_name = "BINARY")]
    earlier: Option<PathBuf>,
    /// Minutes for which the steady load goes on
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(2..=1440))]
    minutes: u32,
    #[command(flatten)]
    role: Role,
}

#[derive(Clone, Copy, clap::Args)]
struct Effort {
    /// Rounds of load
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Seconds for which each proxy is loaded in a round, up to 8
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Cold starts of each program, and requests to a frozen one
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    wakes: u32,
}

/// These are the other parts that this program plays for its benchmarks.
#[derive(clap::Args)]
struct Role {
    /// The program behind the gateway
    #[arg(long, hide = true)]
    serve: bool,
    /// The backend for uploads and WebSockets
    #[arg(long, hide = true)]
    streams: Option<SocketAddr>,
    /// The backend for gRPC
    #[arg(long, hide = true)]
    grpc: Option<SocketAddr>,
    /// The parent of this command, which prints what that cost
    #[arg(long, hide = true, num_args = 1.., allow_hyphen_values = true)]
    meter: Vec<String>,
    /// Pingora with no policy
    #[arg(long, hide = true, num_args = 3)]
    bare: Vec<SocketAddr>,
    /// A controller that starts nothing
    #[arg(long, hide = true)]
    plan: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// Forwarding to a running backend, beside nginx, HAProxy, Traefik and a bare Pingora
    Warm,
    /// Only the warm benchmark's TCP traffic
    Tcp,
    /// Two threads beside one
    Threads,
    /// Latency at a steady rate; refusing, and overload
    Latency,
    /// The memory of idle connections, held requests and quiet WebSockets
    Crowd,
    /// 10,000 services beside 10, and wakes per second
    Fleet,
    /// 10,000 routes beside none
    Routes,
    /// A cold start, beside starting the same program directly
    Wake,
    /// The wake of a group and of a chain of dependencies, beside their slowest member's
    Stack,
    /// Memory and CPU with 512 services and no traffic
    Idle,
    /// From 0 to 200 clients and back, with a rollout
    Step,
    /// A frozen instance beside a warm one
    Freeze,
    /// Simulated cold starts and instance-seconds, with and without prewarm
    Prewarm,
    /// A container's wake beside a bare start and a bare unpause, and 200 sleeping containers
    Docker,
    /// A wake split between Rouse and Kubernetes, and the controller with 5,000 pods
    Kubernetes,
    /// Two gateways with 1,000 workloads in 300 namespaces that have opted in
    Namespaces,
    /// Losing the owner of two gateways
    Takeover,
    /// A tenant's first response, warm pool traffic, and 10,000 functions
    Pools,
    /// Ceilings for 5,000 nodes, and `--once` beside Autofission
    Capacity,
    /// An hour of steady load with wakes and reloads; fails unless memory and descriptors stay level
    Steady,
}

fn main() -> Result<()> {
    let Args { mut benchmarks, effort, traffic, chart, earlier, minutes, role } = Args::parse();
    if role.serve {
        return program::serve();
    } else if let Some(address) = role.streams {
        return streams::serve(address);
    } else if let Some(address) = role.grpc {
        return grpc::serve(address);
    } else if let [program, arguments @ ..] = &role.meter[..] {
        return machine::meter(program, arguments);
    } else if let [listen, http2, backend] = role.bare[..] {
        bare::serve(listen, http2, backend);
    } else if let Some(plan) = role.plan {
        return fleet::controller::serve(serde_json::from_str(&plan)?);
    }
    // A connection that an open loop does not need is silent, and must not reach the head timeout.
    ensure!((0.1..=8.0).contains(&effort.seconds), "--seconds must be from 0.1 to 8");
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    println!("{}", machine::describe()?);
    if benchmarks.is_empty() {
        benchmarks = Benchmark::value_variants().into();
        benchmarks.retain(|benchmark| ![Benchmark::Tcp, Benchmark::Steady].contains(benchmark));
    }
    let traffic = if traffic.is_empty() { Traffic::value_variants() } else { &traffic };
    for benchmark in benchmarks {
        match benchmark {
            Benchmark::Warm => warm::run(traffic, effort, chart.as_deref())?,
            Benchmark::Tcp => warm::run(&Traffic::TCP, effort, None)?,
            Benchmark::Threads => threads::run(effort)?,
            Benchmark::Stack => stack::run()?,
            Benchmark::Latency => latency::run(effort)?,
            Benchmark::Crowd => crowd::run()?,
            Benchmark::Fleet => fleet::run(effort)?,
            Benchmark::Routes => routes::run(effort, earlier.as_deref())?,
            Benchmark::Wake => wake::run(effort.wakes)?,
            Benchmark::Idle => idle::run()?,
            Benchmark::Step => step::run()?,
            Benchmark::Freeze => freeze::run(effort.wakes)?,
            Benchmark::Prewarm => prewarm::run()?,
            Benchmark::Docker => docker::run(effort.wakes)?,
            Benchmark::Kubernetes => kubernetes::run(effort.wakes)?,
            Benchmark::Namespaces => namespaces::run()?,
            Benchmark::Takeover => takeover::run()?,
            Benchmark::Pools => pools::run(effort)?,
            Benchmark::Capacity => capacity::run()?,
            Benchmark::Steady => steady::run(minutes)?,
        }
    }
    Ok(())
}

/// Returns an installation of the `rouse` that was built beside this program.
fn site() -> Result<rouse_testkit::Site> {
    Ok(rouse_testkit::Site::new(binary()?))
}

fn binary() -> Result<std::path::PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("rouse"))
}
