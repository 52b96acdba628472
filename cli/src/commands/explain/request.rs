//! This is the request that `rouse explain` is asked about, described as it would be to curl.

use http::uri::{Scheme, Uri};
use rouse_shared::host;
use rouse_shared::route::Request;

use crate::Misuse;
use crate::args::Explain;

#[derive(Clone)]
pub struct ExampleRequest {
    /// The host is normalized.
    pub host: String,
    pub port: Option<u16>,
    /// The URL begins with `http://`. One without a scheme stands for either.
    pub is_plain: bool,
    path: String,
    method: String,
    headers: Vec<(String, String)>,
}

impl ExampleRequest {
    /// Returns nothing for a service's name, which has neither a dot nor a colon before its first slash.
    pub fn of(options: &Explain) -> Result<Option<Self>, Misuse> {
        let text = &options.name;
        let before_slash = text.split('/').next().unwrap_or_default();
        if !before_slash.contains(['.', ':']) {
            return Ok(None);
        }
        let has_scheme = before_slash.ends_with(':');
        let scheme = if has_scheme { "" } else { "http://" };
        let bad_url = || {
            Misuse("that is not a URL; write one such as http://shop.example.com/api, with spaces percent-encoded".into())
        };
        let uri: Uri = format!("{scheme}{text}").parse().map_err(|_| bad_url())?;
        let headers =
            options.headers.iter().map(|line| header(line)).collect::<Result<Vec<_>, _>>()?;
        let named =
            headers.iter().find(|(name, _)| name == "host").map(|(_, value)| value.as_str());
        let host =
            named.or(uri.host()).and_then(|authority| host::of_authority(authority.as_bytes()));
        Ok(Some(Self {
            host: host.ok_or_else(bad_url)?.into(),
            method: options.method.as_deref().unwrap_or("GET").to_ascii_uppercase(),
            port: uri.port_u16(),
            is_plain: has_scheme && uri.scheme() == Some(&Scheme::HTTP),
            path: uri.path().into(),
            headers,
        }))
    }

    pub fn with_path(&self, path: &str) -> Self {
        Self { path: path.into(), ..self.clone() }
    }
}

fn header(line: &str) -> Result<(String, String), Misuse> {
    let parts = line.split_once(':').filter(|(name, _)| http::HeaderName::try_from(*name).is_ok());
    let mistake =
        || Misuse("--header needs a name, a colon and a value, such as 'X-Canary: 1'".into());
    let (name, value) = parts.ok_or_else(mistake)?;
    Ok((name.to_ascii_lowercase(), value.trim_ascii().into()))
}

impl Request for ExampleRequest {
    fn method(&self) -> &str {
        &self.method
    }

    fn path(&self) -> &[u8] {
        self.path.as_bytes()
    }

    fn header_values<'a>(&'a self, wanted: &str) -> impl Iterator<Item = &'a [u8]> {
        let lines = self.headers.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted));
        lines.map(|(_, value)| value.as_bytes())
    }
}
