//! This tells an instance which function it has been assigned to.

use std::error::Error;
use std::net::SocketAddr;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use jiff::{SignedDuration, Timestamp};
use rouse_shared::config::Pools;
use rouse_shared::function::Function;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::SigningKey;

const TOKEN_LIFE: SignedDuration = SignedDuration::from_hours(7 * 24);
const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Assigner {
    pub settings: Pools,
    pub key: SigningKey,
}

impl Assigner {
    /// `pod` is the instance's own name. The error is worded to follow "it".
    pub async fn assign(
        &self,
        function: &Function,
        pod: &str,
        address: SocketAddr,
    ) -> Result<(), String> {
        let limit = self.settings.assign_timeout;
        match timeout(limit, self.post(function, pod, address)).await {
            Ok(Ok(StatusCode::OK)) => Ok(()),
            Ok(Ok(status)) => Err(format!(
                "answered its assignment with status {}; check that it has Rouse's public key",
                status.as_u16()
            )),
            Ok(Err(cause)) => Err(format!("could not be sent its assignment: {cause}")),
            Err(_) => Err(format!("did not answer its assignment within {limit:?}")),
        }
    }

    async fn post(
        &self,
        function: &Function,
        pod: &str,
        address: SocketAddr,
    ) -> Result<StatusCode, Box<dyn Error + Send + Sync>> {
        let request = Request::post(&self.settings.assign_path)
            .header(HOST, address.to_string())
            .header(CONTENT_LENGTH, 0)
            .header(CONNECTION, "close")
            .header("X-Skipper-Function", function.to_json())
            .header("X-Skipper-Token", self.token(function, pod)?)
            .body(Empty::<Bytes>::new())?;
        let stream = TcpStream::connect(address).await?;
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(timeout(self.settings.assign_timeout, connection));
        let (head, body) = sender.send_request(request).await?.into_parts();
        // To the end, since a program may send its status before it has done the work.
        Limited::new(body, MAX_BODY_BYTES).collect().await?;
        Ok(head.status)
    }

    fn token(
        &self,
        function: &Function,
        pod: &str,
    ) -> Result<String, Box<dyn Error + Send + Sync>> {
        let now = Timestamp::now();
        let claims = json!({
            "sub": function.tenant,
            "iat": format!("{now:.0}"),
            "nbf": format!("{now:.0}"),
            "exp": format!("{:.0}", now.checked_add(TOKEN_LIFE)?),
            "namespace": function.namespace,
            "deployment": function.deployment,
            "pod": pod,
        });
        Ok(self
            .key
            .sign(self.settings.token_version, claims.to_string().as_bytes())
            .or(Err("its token cannot be signed"))?)
    }
}
