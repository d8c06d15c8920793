//! OTLP spans: one for a request, and one under it for each leg.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::Outcome;
use crate::fleet::RankRef;
use crate::moriio::Nonce;

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("cannot export to otlp_endpoint: expected an http:// or https:// URL")]
    Scheme,
    #[error("cannot export to otlp_endpoint: {0}")]
    Client(#[from] reqwest::Error),
    #[error("cannot export to otlp_endpoint: {0}")]
    Exporter(#[from] opentelemetry_otlp::ExporterBuildError),
}

pub struct Spans {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Spans {
    pub fn new(collector: &reqwest::Url) -> Result<Self, ExportError> {
        let mut endpoint = collector.clone();
        if endpoint.path() == "/" {
            endpoint.set_path("/v1/traces");
        }
        let client = reqwest::blocking::Client::builder().no_proxy().timeout(EXPORT_TIMEOUT);
        let client = match endpoint.scheme() {
            "http" => client.tls_certs_only([]),
            "https" => client,
            _ => return Err(ExportError::Scheme),
        };
        let client = client.build()?;
        let exporter =
            SpanExporter::builder().with_http().with_http_client(client).with_endpoint(endpoint);
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.build()?)
            .with_resource(Resource::builder().with_service_name(env!("CARGO_PKG_NAME")).build())
            .build();
        Ok(Self { tracer: provider.tracer(env!("CARGO_PKG_NAME")), provider })
    }

    pub fn flush(&self) {
        if let Err(error) = self.provider.shutdown_with_timeout(EXPORT_TIMEOUT) {
            tracing::warn!("some spans were not exported: {error}");
        }
    }

    pub fn start_request(&self, route: &'static str, headers: &HeaderMap) -> Context {
        let header =
            |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<String, String> = HEADERS.into_iter().filter_map(header).collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let span = self.tracer.span_builder(route).with_kind(SpanKind::Server);
        let span = span.with_attributes([KeyValue::new("http.route", route)]);
        parent.with_span(span.start_with_context(&self.tracer, &parent))
    }

    pub fn start_leg(&self, parent: &Context, rank: &RankRef, headers: &mut HeaderMap) -> LegSpan {
        let span = self
            .tracer
            .span_builder(rank.instance.registration.role.name())
            .with_kind(SpanKind::Client);
        let span = span.with_attributes([
            KeyValue::new("server.address", rank.instance.name().to_owned()),
            KeyValue::new("moriio.dp_rank", i64::from(rank.rank)),
        ]);
        let context = parent.with_span(span.start_with_context(&self.tracer, parent));
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut carrier);
        for name in HEADERS {
            let value = carrier.get(name).filter(|value: &&String| !value.is_empty());
            if let Some(Ok(value)) = value.map(HeaderValue::try_from) {
                headers.insert(name, value);
            }
        }
        LegSpan(Some(Box::new(context)))
    }
}

pub fn end_request(context: &Context, id: Nonce, status: Option<StatusCode>, outcome: Outcome) {
    let span = context.span();
    span.set_attribute(KeyValue::new("moriio.request_id", id.to_string()));
    span.set_attribute(KeyValue::new("moriio.outcome", outcome.name()));
    span.set_attributes(
        status.map(|x| KeyValue::new("http.response.status_code", i64::from(x.as_u16()))),
    );
    if outcome == Outcome::Error {
        span.set_status(Status::error("the request failed"));
    }
    span.end();
}

/// Ends when it is dropped.
#[derive(Default)]
pub struct LegSpan(Option<Box<Context>>);

impl LegSpan {
    pub fn fail(&self, error: &dyn Display) {
        if let Some(context) = &self.0 {
            context.span().set_status(Status::error(error.to_string()));
        }
    }
}
