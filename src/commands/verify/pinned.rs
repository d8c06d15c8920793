//! Sends a request through one pair of a running proxy.

use std::time::Duration;

use http::Method;
use serde_json::Value;

use super::pairs::NamedPair;
use crate::commands::remote::{ProxyClient, RemoteError, root_cause, successful};
use crate::commands::table::printable;
use crate::health::Verdict;
use crate::proof::{AskError, TrialPair, TrialReply, Way, finding_name};
use crate::server::{HANDOFF_HEADER, PIN_HEADER};

pub struct Pinned<'a> {
    pub client: &'a ProxyClient,
    pub pair: NamedPair<'a>,
    pub timeout: Duration,
}

impl Pinned<'_> {
    /// Tells the proxy, which takes the pair out or brings it back.
    pub async fn report(&self, verdict: Verdict) -> Result<(), RemoteError> {
        let path = format!("/findings/{}?tokens={}", finding_name(verdict.finding), verdict.tokens);
        let post = self.client.request(Method::POST, &path).header(PIN_HEADER, self.pair.pin());
        successful(self.client.send(post).await?).await.map(drop)
    }
}

impl From<RemoteError> for AskError {
    fn from(error: RemoteError) -> Self {
        match error {
            RemoteError::Refused { status, message } => {
                Self::Status { status, message: printable(&message) }
            }
            error => Self::Unanswered(error.to_string()),
        }
    }
}

impl TrialPair for Pinned<'_> {
    async fn ask(&self, way: Way, request: &Value) -> Result<TrialReply, AskError> {
        let pin = match way {
            Way::Pair => self.pair.pin(),
            Way::PrefillAlone => format!("{} alone", self.pair.pin()),
        };
        let post = self.client.request(Method::POST, "/v1/completions");
        let post = post.header(PIN_HEADER, pin).json(request).timeout(self.timeout);
        let reply = successful(self.client.send(post).await?).await?;
        let handoff_ms =
            reply.headers().get(HANDOFF_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let events = reply.bytes().await.map_err(|error| match error.is_timeout() {
            true => AskError::Unanswered("the answer did not end in time".into()),
            false => AskError::Broken(root_cause(&error)),
        })?;
        Ok(TrialReply { events, handoff_ms })
    }
}
