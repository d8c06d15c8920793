//! What `verify` prints at its end, and its exit code.

use super::pairs::{self, NamedPair, NamedRank};
use crate::commands::table::table;
use crate::commands::{CommandError, CommandResult, exit_code, print};
use crate::health::Cause;
use crate::proof::{Failed, Length, Passed};
use crate::server::Status;

const RESTARTED: &str = "one side has restarted on its old handshake_port. Start it on a new one, or \
                         restart the other side";
const KILLS_DECODES: &str = "two decodes have died as they read from this prefill. Restart it";

pub enum PairOutcome {
    Sound(Passed),
    Broken {
        failed: Failed,
        is_taken_out: bool,
    },
    /// It is out for this cause, and to try it could kill an engine.
    Untried(Cause),
    /// The proxy would never use this pair.
    NotAPair,
}

impl PairOutcome {
    pub fn cell(&self) -> String {
        match self {
            Self::Sound(Passed { handoff_ms: Some(ms), .. }) => format!("ok {ms} ms"),
            Self::Sound(_) => "ok".into(),
            Self::Broken { .. } | Self::Untried(_) => "BROKEN".into(),
            Self::NotAPair => "-".into(),
        }
    }
}

fn matrix(
    prefills: &[NamedRank],
    decodes: &[NamedRank],
    outcomes: &[(NamedPair, PairOutcome)],
) -> String {
    let cell = |prefill: &NamedRank, decode: &NamedRank| {
        let found =
            outcomes.iter().find(|(pair, _)| pair.prefill == *prefill && pair.decode == *decode);
        found.map_or(".".into(), |(_, outcome)| outcome.cell())
    };
    let headings =
        ["prefill \\ decode".into()].into_iter().chain(decodes.iter().map(NamedRank::to_string));
    let row = |prefill: &NamedRank| {
        [prefill.to_string()]
            .into_iter()
            .chain(decodes.iter().map(|decode| cell(prefill, decode)))
            .collect()
    };
    table(&[headings.collect()].into_iter().chain(prefills.iter().map(row)).collect::<Vec<_>>())
}

fn print_how_they_passed(passes: &[&Passed]) {
    let by_known_answer = passes.iter().filter(|passed| !passed.by_reference).count();
    if by_known_answer > 0 {
        print(&format!(
            "{by_known_answer} were judged by the known answer, as their prefill cannot serve a request alone."
        ));
    }
    let long_tokens = |passed: &&Passed| match passed.length {
        Length::Short => None,
        Length::Long(tokens) => Some(tokens),
    };
    let lengths: Vec<u64> = passes.iter().filter_map(long_tokens).collect();
    if let Some(least) = lengths.iter().min() {
        print(&format!(
            "{} passed a long prompt too, of about {least} tokens or more.",
            lengths.len()
        ));
    }
}

pub fn conclude(status: &Status, outcomes: &[(NamedPair, PairOutcome)]) -> CommandResult {
    let mut passes = Vec::new();
    let mut faults = Vec::new();
    let mut taken_out = 0;
    for (pair, outcome) in outcomes {
        match outcome {
            PairOutcome::Sound(passed) => passes.push(passed),
            PairOutcome::Broken { failed, is_taken_out } => {
                faults.push(format!("BROKEN {pair}: {failed}"));
                taken_out += usize::from(*is_taken_out);
            }
            PairOutcome::Untried(cause) => {
                let why = if *cause == Cause::Restart { RESTARTED } else { KILLS_DECODES };
                faults.push(format!("BROKEN {pair}: {why}. It was not tried; see --try-restarted"));
            }
            PairOutcome::NotAPair => {}
        }
    }
    if passes.is_empty() && faults.is_empty() {
        return Err(CommandError::NoPair { problems: status.problems.clone() });
    }
    let prefills = pairs::ranks(status, "prefill");
    let decodes = pairs::ranks(status, "decode");
    print(&format!("\n{}", matrix(&prefills, &decodes, outcomes)));
    print(
        "Times are from prefill's reply to the first token. `-` cannot pair, and `.` was not tried.\n",
    );
    for worker in status.workers.iter().filter(|worker| !pairs::is_usable(worker)) {
        print(&format!("Not checked: {} {} is {}.", worker.role, worker.address, worker.state));
    }
    print_how_they_passed(&passes);
    faults.iter().for_each(|fault| print(fault));
    if taken_out > 0 {
        print(&format!("The proxy has taken {taken_out} out of service, until they pass."));
    }
    print(&format!("Pairs: {} sound, {} broken.", passes.len(), faults.len()));
    Ok(exit_code(faults.is_empty()))
}
