//! This implements `rouse explain`, of a service or of a URL.

mod monitors;
mod request;
mod service;
mod url;

use std::path::Path;

use anyhow::Result;

use request::ExampleRequest;
pub use service::{by_node, size};

use crate::Misuse;
use crate::args::Explain;
use crate::client::Client;

pub async fn run(config: &Path, options: &Explain) -> Result<()> {
    let request = ExampleRequest::of(options)?;
    if request.is_none() && (options.method.is_some() || !options.headers.is_empty()) {
        let mistake = "--method and --header describe a request; give its URL, such as http://shop.example.com/";
        return Err(Misuse(mistake.into()).into());
    }
    let client = Client::locate(config, &options.gateway)?;
    match request {
        Some(request) => url::run(&client, &request, options.format.output).await,
        None => service::run(&client, &options.name, options.format.output).await,
    }
}
