//! This reads `[tracing]`: where spans go. OpenTelemetry's own variables are read too.

use serde::{Deserialize, Serialize};

use super::reader::Table;
use super::setting::kinds::{any_text, real, text};
use super::setting::settings;
use super::{InstallationTables, Overrides};

const ENDPOINT_FIX: &str = "use an OTLP/HTTP receiver's URL, without credentials or a query, such as \"http://127.0.0.1:4318\"";
const PATH: &str = "/v1/traces";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracing {
    /// The URL includes its path.
    pub url: String,
    /// This share is sampled of the requests whose caller has not decided.
    pub sample_ratio: f64,
    pub service_name: String,
}

settings! {
    pub(super) struct TracingSettings {
        /// Spans go to this OTLP/HTTP receiver, such as `http://127.0.0.1:4318`. `OTEL_SDK_DISABLED=true`
        /// and `OTEL_TRACES_EXPORTER=none` turn them off.
        endpoint: Option<String> = text("URL", url)
            .flag_named("tracing-endpoint").variable("OTEL_EXPORTER_OTLP_ENDPOINT").secret(),
        /// This share of requests begins a trace, where the caller has not decided.
        sample_ratio: f64 = real(0.0..=1.0).or(1.0)
            .flag_named("tracing-sample-ratio").variable("OTEL_TRACES_SAMPLER_ARG"),
        /// The gateway has this name in traces.
        service_name: String = any_text("NAME").or("rouse".into())
            .flag_named("tracing-service-name").variable("OTEL_SERVICE_NAME"),
    }
}

impl Tracing {
    /// Reads the settings. There are none without an endpoint.
    pub(super) fn read(root: &Table<'_>, flags: &Overrides) -> Option<Self> {
        let TracingSettings { endpoint, sample_ratio, service_name } =
            Table::with(InstallationTables::tracing(root), |table| {
                TracingSettings::read(table, flags)
            });
        if variable_is("OTEL_SDK_DISABLED", "true") || variable_is("OTEL_TRACES_EXPORTER", "none") {
            return None;
        }
        Some(Self { url: endpoint?, sample_ratio, service_name })
    }
}

/// OpenTelemetry's specification has booleans and names compared in any case.
fn variable_is(name: &str, value: &str) -> bool {
    std::env::var(name).is_ok_and(|found| found.trim().eq_ignore_ascii_case(value))
}

fn url(text: &str) -> Result<String, &'static str> {
    let base = text.trim_end_matches('/');
    let url = format!("{}{PATH}", base.strip_suffix(PATH).unwrap_or(base));
    let is_web = |uri: http::Uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.path().ends_with(PATH)
    };
    (url.parse().is_ok_and(is_web) && !url.contains(['@', '?', '#']))
        .then_some(url)
        .ok_or(ENDPOINT_FIX)
}
