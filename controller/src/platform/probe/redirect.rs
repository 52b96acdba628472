//! This follows a health check's redirects as a kubelet does.

use http::Response;
use http::header::LOCATION;
use hyper::body::Incoming;
use url::Url;

use super::{Probe, ProbeError};

/// A kubelet's probe fails when it has made this many requests.
const MOST_REQUESTS: usize = 10;

/// Returns the response by which the check is judged. A redirect to another host is one, and so passes.
pub(super) async fn follow(
    probe: &Probe,
    path: &str,
    mut response: Response<Incoming>,
) -> Result<Response<Incoming>, ProbeError> {
    let mut url =
        Url::parse(&format!("http://{}{path}", probe.address)).or(Err(ProbeError::Garbled))?;
    for _ in 1..MOST_REQUESTS {
        let is_followed = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
        let location = response.headers().get(LOCATION).filter(|_| is_followed);
        let next = location.and_then(|location| url.join(location.to_str().ok()?).ok());
        let Some(next) = next.filter(|next| next.host() == url.host()) else { return Ok(response) };
        // Only the kubelet can tell what comes of TLS, or of another port.
        if next.origin() != url.origin() {
            break;
        }
        url = next;
        let target = &url[url::Position::BeforePath..url::Position::AfterQuery];
        response =
            probe.request(probe.connect().await?, target).await.or(Err(ProbeError::Garbled))?;
    }
    Err(ProbeError::Status(response.status().as_u16()))
}
