//! A request that generates nothing. It holds no blocks, so it needs no machine and may be dropped.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};

use super::connection::Connection;
use super::exchange::{Reading, Received, engine_request, exchange, key_withheld_from};
use super::relay::{PrefillResult, Source, relay};
use super::{Answer, Upstream};
use crate::config::Settings;
use crate::fleet::{Instance, RankRef};
use crate::json::Rope;
use crate::openai::{IdRewrite, PrefillUsage, Route};
use crate::request::{Failure, LegError};

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub ids: IdRewrite,
    pub timeout: Duration,
}

impl Call {
    pub(super) async fn once(
        &self,
        instance: &Arc<Instance>,
        server: SocketAddr,
        settings: &Settings,
    ) -> Result<Received, LegError> {
        let connection = Connection::open(server, settings.connect_timeout_secs.0).await?;
        let mut body = Rope::default();
        body.share(&self.body, &self.body);
        let key_withheld_from = key_withheld_from(instance, &self.headers);
        let request =
            engine_request(instance, self.method.clone(), self.uri.clone(), &self.headers, body);
        let reading = Reading {
            route: None,
            ids: self.ids.clone(),
            key_withheld_from,
            max_bytes: settings.max_payload_size.get(),
            keep_alives: None,
        };
        exchange(connection, request, &reading).await
    }
}

impl Upstream {
    pub async fn call(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
        call: &Call,
        settings: &Settings,
    ) -> Result<Answer, Failure> {
        self.call_at(instance, instance.addresses.http, call, settings).await
    }

    /// The same, to one of the instance's `servers`.
    pub async fn call_at(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
        server: SocketAddr,
        call: &Call,
        settings: &Settings,
    ) -> Result<Answer, Failure> {
        // One that met a closed connection can simply be repeated.
        let twice = async {
            match call.once(instance, server, settings).await {
                Err(LegError::Stale) => call.once(instance, server, settings).await,
                result => result,
            }
        };
        let result = tokio::time::timeout(call.timeout, twice).await;
        match result.unwrap_or(Err(LegError::TimedOut("the time for this route"))) {
            Ok(Received::Whole(mut reply)) => {
                reply.body = call.ids.apply(reply.body);
                Ok(Answer::Whole(reply))
            }
            // Only a stored response can be fetched as a stream.
            Ok(Received::Stream(stream)) => {
                let source = Source {
                    upstream: self.clone(),
                    route: Route::Responses,
                    rank: RankRef { instance: instance.clone(), rank: 0 },
                    ids: call.ids.clone(),
                    prefill: PrefillResult::Known(PrefillUsage::default()),
                    lease: None,
                };
                Ok(relay(source, stream, settings).into())
            }
            Err(error) => Err(error.into_failure(instance.registration.role)),
        }
    }
}
