//! These are the commands that print something for another program: a browser, an editor, a
//! shell or `man`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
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

pub fn man_pages(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Args::command(), directory))
        .with_context(|| format!("cannot write the manual pages to {}", directory.display()))
}
