//! What a check that did not pass says of its pair, and the count of findings.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::trial::{AskError, Failed, Passed, TrialError};
use crate::health::{Finding, Verdict};

pub const FINDINGS: [Finding; 4] =
    [Finding::Sound, Finding::WrongText, Finding::Failed, Finding::Inconclusive];

/// As a metric label, and in the route that takes a finding.
pub fn finding_name(finding: Finding) -> &'static str {
    match finding {
        Finding::Sound => "sound",
        Finding::WrongText => "wrong_text",
        Finding::Failed => "failed",
        Finding::Inconclusive | Finding::Unclear | Finding::Refused => "inconclusive",
    }
}

impl AskError {
    pub(super) fn finding(&self) -> Finding {
        match self {
            _ if self.is_rejection() => Finding::Refused,
            // An engine is busy, a pinned instance has left, or the proxy is stopping.
            _ if self.is_temporary() => Finding::Inconclusive,
            Self::Unanswered(_) => Finding::Inconclusive,
            Self::Status { .. } | Self::Broken(_) => Finding::Failed,
        }
    }
}

impl Failed {
    pub fn finding(&self) -> Finding {
        match &self.fault {
            TrialError::Request(error) => error.finding(),
            TrialError::Reference(error) if !error.is_rejection() => Finding::Inconclusive,
            // The pair has answered, and nothing will ever tell whether rightly.
            TrialError::Reference(_) | TrialError::Unclear(_) => Finding::Unclear,
            TrialError::WrongText(_) => Finding::WrongText,
        }
    }
}

/// Of a trial that was to have a prompt of `asked` tokens.
pub fn verdict(result: &Result<Passed, Failed>, asked: u64) -> Verdict {
    let (finding, length) = match result {
        Ok(passed) => (Finding::Sound, passed.length),
        Err(failed) => (failed.finding(), failed.length),
    };
    // A prompt that was cut to fit stands for the length that was asked for.
    let tokens = length.tokens().max(asked);
    Verdict { fills_context: length.tokens() < asked, ..Verdict::new(finding, tokens) }
}

pub struct CheckCounter(Family<[(&'static str, &'static str); 1], Counter>);

impl CheckCounter {
    pub fn register(registry: &mut Registry) -> Self {
        let family = Family::default();
        // A series that appears only with its first failure hides that failure from `rate`.
        for finding in FINDINGS {
            drop(family.get_or_create(&[("finding", finding_name(finding))]));
        }
        registry.register("checks", "The proxy's own checks of pairs and ranks", family.clone());
        Self(family)
    }

    pub(super) fn count(&self, finding: Finding) {
        self.0.get_or_create(&[("finding", finding_name(finding))]).inc();
    }
}
