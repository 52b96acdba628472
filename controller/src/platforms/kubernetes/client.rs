//! This makes a client for the API server from a kubeconfig or a pod's credentials.

use std::net::IpAddr;

pub fn from_config(mut config: kube::Config) -> kube::Result<kube::Client> {
    // A write that is repeated out of sight could be one that is no longer wanted.
    config.default_retry = false;
    // kube honours `HTTPS_PROXY` and `NO_PROXY`, but unlike kubectl it would also send loopback there.
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let is_from_environment = |url: &mut http::Uri| {
        let mut variables = ["HTTPS_PROXY", "https_proxy"].into_iter().flat_map(std::env::var);
        variables.any(|text| text.parse().is_ok_and(|given: http::Uri| given == *url))
    };
    config.proxy_url.take_if(|url| is_loopback && is_from_environment(url));
    // kubectl takes a bare `HOST:PORT` for an HTTP proxy.
    if let Some(url) = config.proxy_url.as_mut().filter(|url| url.scheme().is_none())
        && let Ok(whole) = format!("http://{url}").parse()
    {
        *url = whole;
    }
    config.try_into()
}
