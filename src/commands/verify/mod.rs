//! `verify`: proves that KV gets from each prefill rank to each decode rank.

mod pairs;
mod riddle;

use std::io::Write;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Method, StatusCode};

use self::pairs::{Pair, Rank};
use self::riddle::{Mismatch, Riddle, Sample};
use super::remote::{Client, RemoteError, root_cause, successful};
use super::table::table;
use super::{CommandError, CommandResult, Remote, exit_code, print};
use crate::server::{HANDOFF_HEADER, PIN_HEADER, Status};

/// Fresh prompts for a pair whose first answer was wrong. Both must then be right.
const SECOND_OPINIONS: usize = 2;

#[derive(Debug, clap::Args)]
pub struct VerifyOptions {
    /// Sample when there are more pairs than this; every rank is still covered
    #[arg(long, default_value = "256", value_name = "N")]
    max_pairs: usize,
    /// Difference in a token's logprob that counts as noise
    #[arg(long, default_value = "0.5", value_name = "NATS")]
    tolerance: f64,
    /// Pairs to check at once
    #[arg(long, default_value = "4", value_name = "N")]
    concurrency: std::num::NonZeroUsize,
    /// Time for one request; an engine's first can be slow
    #[arg(long, default_value = "180")]
    timeout_secs: u32,
    #[command(flatten)]
    remote: Remote,
}

enum Finding {
    Sound {
        handoff_ms: Option<u64>,
        by_reference: bool,
    },
    Broken(PairFault),
    /// The proxy would never use this pair.
    NotAPair,
}

#[derive(Debug, thiserror::Error)]
enum PairFault {
    #[error(transparent)]
    Request(RemoteError),
    #[error("the stream broke off: {}", root_cause(.0))]
    Stream(#[source] reqwest::Error),
    #[error(transparent)]
    Answer(Mismatch),
}

#[derive(Default)]
struct Reply {
    sample: Sample,
    handoff_ms: Option<u64>,
}

/// Why the check of a pair ends before there are answers to compare.
enum Stop {
    Found(Finding),
    /// Nothing can be checked, for example without the admin key.
    Fatal(RemoteError),
}

struct Verifier {
    client: Client,
    options: VerifyOptions,
}

impl Verifier {
    /// With `alone`, prefill answers with no transfer. `None` means that it cannot.
    async fn ask(
        &self,
        pair: &Pair<'_>,
        riddle: &Riddle,
        alone: bool,
    ) -> Result<Option<Reply>, Stop> {
        let broken = |fault| Stop::Found(Finding::Broken(fault));
        let failed = |error| broken(PairFault::Request(error));
        let pin = format!("{} {}{}", pair.prefill, pair.decode, if alone { " alone" } else { "" });
        let request = self.client.request(Method::POST, "/v1/completions").header(PIN_HEADER, pin);
        let request = request
            .json(&riddle.request(pair.model()))
            .timeout(Duration::from_secs(self.options.timeout_secs.into()));
        let reply = self.client.send(request).await.map_err(failed)?;
        let reply = match reply.status() {
            StatusCode::CONFLICT => return Err(Stop::Found(Finding::NotAPair)),
            StatusCode::BAD_REQUEST if alone => return Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                successful(reply).await.map_err(Stop::Fatal)?
            }
            _ => successful(reply).await.map_err(failed)?,
        };
        let handoff_ms =
            reply.headers().get(HANDOFF_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let events = reply.bytes().await.map_err(|error| broken(PairFault::Stream(error)))?;
        Ok(Some(Reply { sample: Sample::from_stream(&events), handoff_ms }))
    }

    async fn check_once(&self, pair: &Pair<'_>) -> Result<Finding, Stop> {
        let riddle = Riddle::fresh();
        let Reply { sample: answer, handoff_ms } =
            self.ask(pair, &riddle, false).await?.unwrap_or_default();
        let reference = self.ask(pair, &riddle, true).await?.map(|reply| reply.sample);
        let comparison = match &reference {
            Some(reference) => answer.compare(reference, self.options.tolerance),
            None => riddle.check(&answer),
        };
        Ok(match comparison {
            Ok(()) => Finding::Sound { handoff_ms, by_reference: reference.is_some() },
            Err(mismatch) => Finding::Broken(PairFault::Answer(mismatch)),
        })
    }

    async fn check(&self, pair: &Pair<'_>) -> Result<Finding, RemoteError> {
        let checked = async {
            let mut finding = self.check_once(pair).await?;
            if matches!(finding, Finding::Broken(_)) {
                for _ in 0..SECOND_OPINIONS {
                    finding = self.check_once(pair).await?;
                    if matches!(finding, Finding::Broken(_)) {
                        break;
                    }
                }
            }
            Ok(finding)
        };
        match checked.await {
            Ok(finding) | Err(Stop::Found(finding)) => Ok(finding),
            Err(Stop::Fatal(error)) => Err(error),
        }
    }
}

impl Finding {
    fn cell(&self) -> String {
        match self {
            Self::Sound { handoff_ms: Some(ms), .. } => format!("ok {ms} ms"),
            Self::Sound { .. } => "ok".into(),
            Self::Broken(_) => "BROKEN".into(),
            Self::NotAPair => "-".into(),
        }
    }
}

fn matrix(prefills: &[Rank], decodes: &[Rank], findings: &[(Pair, Finding)]) -> String {
    let cell = |prefill: &Rank, decode: &Rank| {
        let found =
            findings.iter().find(|(pair, _)| pair.prefill == *prefill && pair.decode == *decode);
        found.map_or(".".into(), |(_, finding)| finding.cell())
    };
    let headings =
        ["prefill \\ decode".into()].into_iter().chain(decodes.iter().map(Rank::to_string));
    let row = |prefill: &Rank| {
        [prefill.to_string()]
            .into_iter()
            .chain(decodes.iter().map(|decode| cell(prefill, decode)))
            .collect()
    };
    table(&[headings.collect()].into_iter().chain(prefills.iter().map(row)).collect::<Vec<_>>())
}

pub async fn run(options: VerifyOptions) -> CommandResult {
    let verifier = Verifier { client: options.remote.connect()?, options };
    let status: Status = verifier.client.json(Method::GET, "/workers").await?;
    let prefills = pairs::ranks(&status, "prefill");
    let decodes = pairs::ranks(&status, "decode");
    let chosen = pairs::choose(&prefills, &decodes, verifier.options.max_pairs);
    let total = chosen.len();
    let verifier = &verifier;
    let checks =
        stream::iter(chosen).map(|pair| async move { (pair, verifier.check(&pair).await) });
    let mut checks = checks.buffer_unordered(verifier.options.concurrency.get());
    let mut findings = Vec::new();
    while let Some((pair, finding)) = checks.next().await {
        let finding = finding?;
        let _ = writeln!(
            std::io::stderr(),
            "[{}/{total}] {pair}: {}",
            findings.len() + 1,
            finding.cell()
        );
        findings.push((pair, finding));
    }

    let mut sound = 0;
    let mut by_known_answer = 0;
    let mut faults = Vec::new();
    for (pair, finding) in &findings {
        match finding {
            Finding::Sound { by_reference, .. } => {
                sound += 1;
                by_known_answer += usize::from(!by_reference);
            }
            Finding::Broken(reason) => faults.push(format!("BROKEN {pair}: {reason}")),
            Finding::NotAPair => {}
        }
    }
    if sound == 0 && faults.is_empty() {
        return Err(CommandError::NoPair { problems: status.problems.clone() });
    }
    print(&format!("\n{}", matrix(&prefills, &decodes, &findings)));
    print(
        "Times are from prefill's reply to the first token. `-` cannot pair, and `.` was not tried.\n",
    );
    for worker in status.workers.iter().filter(|worker| !pairs::is_usable(worker)) {
        print(&format!("Not checked: {} {} is {}.", worker.role, worker.address, worker.state));
    }
    if by_known_answer > 0 {
        print(&format!(
            "{by_known_answer} were judged by the known answer, as their prefill cannot serve a request alone."
        ));
    }
    faults.iter().for_each(|fault| print(fault));
    print(&format!("Pairs: {sound} sound, {} broken.", faults.len()));
    Ok(exit_code(faults.is_empty()))
}
