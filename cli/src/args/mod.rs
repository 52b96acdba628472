//! This is the command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use rouse_shared::config::Overrides;

use crate::commands::capacity::Capacity;

/// A scale-to-zero gateway: services sleep when idle, and the next request or connection wakes them
///
/// Rouse stands in front of your processes, Docker containers or Kubernetes pods, and speaks HTTP, gRPC, TCP and
/// PostgreSQL. Describe the services in rouse.toml, or label containers or namespaces, and run `rouse up`.
#[derive(Parser)]
#[command(name = "rouse", version)]
#[command(
    after_help = "Examples:\n  rouse init && rouse up\n  rouse up --platform docker\n  rouse status --watch\n\nExit status: 0 done, 1 failed, 2 bad usage or configuration."
)]
pub struct Args {
    /// The configuration file
    #[arg(long, short, global = true, env = "ROUSE_CONFIG", value_name = "FILE")]
    #[arg(default_value = "rouse.toml", help_heading = "Configuration")]
    pub config: PathBuf,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a configuration and starter programs
    #[command(after_help = "Examples:\n  rouse init\n  rouse init python --name shop")]
    Init(Init),
    /// Check the configuration without starting anything
    #[command(
        after_help = "Examples:\n  rouse check\n  rouse check --platform kubernetes --output json"
    )]
    Check {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Print the Kubernetes objects that the services become, as YAML or JSON
    #[command(after_help = "Examples:\n  rouse render --namespace rouse")]
    Render {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Serve the services, and follow changes to the file and the labels
    ///
    /// This runs the proxy and the controller, and restarts either if it dies.
    ///
    /// With --platform docker, containers opt in by the label rouse.enabled=true, and take further labels such as
    /// rouse.hosts, rouse.port and rouse.idle-seconds. Sablier's labels are read too.
    ///
    /// With --platform kubernetes, namespaces opt in by --namespace-selector, and single workloads of
    /// --watch-namespaces by the label rouse/enabled=true. They take annotations such as rouse/idle-seconds.
    #[command(
        after_help = "Examples:\n  rouse up\n  rouse up --platform docker\n  rouse up --listen 0.0.0.0:8082 --domain apps.example.com"
    )]
    Up(Overrides),
    /// Show whether the services sleep or run, and why; or one in detail
    #[command(
        after_help = "Examples:\n  rouse status --watch\n  rouse status shop/api --output json"
    )]
    Status(Status),
    /// Print a link to the dashboard, with the admin token in it
    #[command(after_help = "Examples:\n  rouse dashboard")]
    Dashboard(GatewayArgs),
    /// Say why a service has as many instances as it does, or which route and service a URL leads to
    #[command(
        after_help = "Examples:\n  rouse explain api\n  rouse explain http://shop.example.com/api --header X-Canary:1"
    )]
    Explain(Explain),
    /// Print what a service's instances have written
    #[command(after_help = "Examples:\n  rouse logs api --follow --tail 20")]
    Logs(Logs),
    /// Start a service now, with what it depends on, and wait until it is ready
    #[command(after_help = "Examples:\n  rouse wake api")]
    Wake(ControlArgs),
    /// Put a service and its group to sleep as soon as they have no requests
    #[command(after_help = "Examples:\n  rouse sleep api")]
    Sleep(ControlArgs),
    /// Stop a service and refuse its requests, also after a restart
    #[command(after_help = "Examples:\n  rouse stop shop/api --no-wait")]
    Stop(ControlArgs),
    /// Let a stopped service wake again
    #[command(after_help = "Examples:\n  rouse resume shop/api")]
    Resume(ControlArgs),
    /// Give back the containers or workloads that Rouse manages, to go on without it
    #[command(
        after_help = "Examples:\n  rouse restore\n  rouse restore --platform docker --state-dir /var/lib/rouse\n  rouse restore --namespace rouse --namespace-selector rouse/enabled=true"
    )]
    Restore(Overrides),
    /// Have a running `rouse up` become the installed program, without refusing a connection
    #[command(after_help = "Examples:\n  rouse upgrade --state-dir /var/lib/rouse")]
    Upgrade(GatewayArgs),
    /// Write a key pair for the tokens of pools
    #[command(after_help = "Examples:\n  rouse keygen --private key.pem --public key.pub.pem")]
    Keygen(Keygen),
    /// Set the MaxScale of Fission's Functions to what fits in the cluster
    #[command(
        after_help = "Examples:\n  rouse capacity --once\n  rouse capacity --from cluster.json --model scheduler"
    )]
    Capacity(Box<Capacity>),
    /// Print the configuration's JSON Schema, for editors
    #[command(after_help = "Examples:\n  rouse schema > rouse.schema.json")]
    Schema,
    /// Print a shell's completions
    #[command(
        after_help = "Examples:\n  rouse completions bash > ~/.local/share/bash-completion/completions/rouse\n  rouse completions fish > ~/.config/fish/completions/rouse.fish"
    )]
    Completions {
        /// The shell that is to read them
        shell: Shell,
    },
    /// Write the manual pages, for `man`
    #[command(after_help = "Examples:\n  rouse man-pages ~/.local/share/man/man1")]
    ManPages {
        /// Where they go; it is made if need be
        directory: PathBuf,
    },
    /// Run only the proxy
    #[command(after_help = "Examples:\n  rouse proxy --threads 4")]
    Proxy(Serve),
    /// Run only the controller
    #[command(after_help = "Examples:\n  rouse controller --upgrade")]
    Controller(Serve),
}

#[derive(clap::Args)]
pub struct Status {
    /// SERVICE, or APP/SERVICE
    pub name: Option<String>,
    /// Keep showing it as it changes
    #[arg(long, short)]
    pub watch: bool,
    #[command(flatten)]
    pub gateway: GatewayArgs,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Serve {
    /// Take over the listeners of the one that is running, which then drains and exits
    #[arg(long)]
    pub upgrade: bool,
    #[command(flatten)]
    pub overrides: Overrides,
}

/// This says how a command finds the running gateway.
#[derive(clap::Args)]
pub struct GatewayArgs {
    /// The gateway's state directory, if it is not the file's
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Explain {
    /// SERVICE, APP/SERVICE, or a URL
    pub name: String,
    /// The method of the request for that URL; GET by default
    #[arg(long, short = 'X')]
    pub method: Option<String>,
    /// A header of that request; may be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    pub headers: Vec<String>,
    #[command(flatten)]
    pub gateway: GatewayArgs,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Format {
    /// Whether the report is for people or for programs
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    #[value(alias = "yaml")]
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct ControlArgs {
    /// SERVICE, or APP/SERVICE
    pub name: String,
    /// Return once the gateway has taken the command, without waiting for its effect
    #[arg(long)]
    pub no_wait: bool,
    #[command(flatten)]
    pub gateway: GatewayArgs,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Logs {
    /// SERVICE, or APP/SERVICE
    pub name: String,
    /// Keep printing what is written
    #[arg(long, short)]
    pub follow: bool,
    /// Begin with the last N lines instead of all that are kept
    #[arg(long, short = 'n', value_name = "N")]
    pub tail: Option<usize>,
    #[command(flatten)]
    pub gateway: GatewayArgs,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Init {
    /// The starter to write; both if none is named
    pub language: Option<Language>,
    /// The application's name
    #[arg(long, default_value = "demo")]
    pub name: String,
}

#[derive(clap::Args)]
pub struct Keygen {
    /// Where the private key goes, as PKCS#8 PEM
    #[arg(long, value_name = "FILE", default_value = "key.pem")]
    pub private: PathBuf,
    /// Where the public key goes, as SPKI PEM
    #[arg(long, value_name = "FILE", default_value = "key.pub.pem")]
    pub public: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Language {
    #[value(alias = "py")]
    Python,
    #[value(alias = "js", alias = "node")]
    Javascript,
}

#[cfg(test)]
mod tests;
