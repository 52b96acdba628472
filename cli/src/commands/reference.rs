//! These are the commands that print something for another program: a browser, an editor or a
//! shell.

use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use rouse_shared::config;

use crate::args::{Args, GatewayArgs};
use crate::client::Client;
use crate::terminal;

pub async fn dashboard(config: &Path, gateway: &GatewayArgs) -> Result<()> {
    terminal::say(&Client::locate(config, gateway)?.dashboard_link().await?);
    Ok(())
}

pub fn schema() -> Result<()> {
    terminal::say_json(&config::schema())
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "rouse", &mut script);
    terminal::say(String::from_utf8(script)?.trim_end());
    Ok(())
}
