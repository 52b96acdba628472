//! This says that the gateway is up, to a person and to systemd.

use std::time::Duration;

use rouse_shared::config::{Listener, Server};
use rouse_shared::tls;
use sd_notify::NotifyState;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::terminal::{self, count};

/// Prints each service's URL, once a request to it would be served.
pub async fn announce(server: &Server, started: &CancellationToken) {
    let client = Client { state_dir: server.state_dir.clone() };
    let status = loop {
        if client.proxies().await.is_ok_and(|count| count > 0)
            && let Ok(status) = client.status().await
        {
            break status;
        }
        sleep(Duration::from_millis(10)).await;
    };
    started.cancel();
    let _ = sd_notify::notify(false, &[NotifyState::Ready]);
    let scheme = |listener| tls::scheme(server.has_tls(listener));
    let services: Vec<_> =
        status.services.iter().filter(|service| !status.urls(service).is_empty()).collect();
    let pools = server.pools.iter().flat_map(|settings| {
        status.pools.iter().map(|pool| {
            [
                format!("  pool {}", pool.name),
                format!("{}://{}/", scheme(Listener::Pools), settings.listen),
            ]
        })
    });
    let urls = services.iter().flat_map(|service| {
        status.urls(service).into_iter().map(|url| [format!("  {}", service.name), url])
    });
    let own = [
        [
            "  metrics".into(),
            format!("{}://{}/metrics", scheme(Listener::Metrics), server.metrics_listen),
        ],
        ["  dashboard".into(), format!("{}://{}/", scheme(Listener::Admin), server.admin_listen)],
    ];
    let table = terminal::table(&urls.chain(pools).chain(own).collect::<Vec<_>>());
    let text = format!(
        "Rouse is up on {} with {}{}:\n{table}",
        server.listen,
        count(services.len(), "service"),
        server
            .pools
            .as_ref()
            .map(|_| format!(" and {}", count(status.pools.len(), "pool")))
            .unwrap_or_default()
    );
    terminal::unless_stuck(move || terminal::say(&text));
}
