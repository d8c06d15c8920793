//! Chooses the pairs of ranks to check.

use std::collections::HashSet;
use std::fmt;

use crate::health::Cause;
use crate::server::{Status, WorkerStatus};

#[derive(Debug, Clone, Copy)]
pub struct NamedRank<'a> {
    worker: &'a WorkerStatus,
    rank: u32,
}

impl PartialEq for NamedRank<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank && self.worker.address == other.worker.address
    }
}

impl fmt::Display for NamedRank<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.worker.address, self.rank)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct NamedPair<'a> {
    pub prefill: NamedRank<'a>,
    pub decode: NamedRank<'a>,
}

impl NamedPair<'_> {
    /// As the pin header names it.
    pub fn pin(&self) -> String {
        format!("{} {}", self.prefill, self.decode)
    }

    /// The cause for which it is out, if a transfer could then kill an engine.
    pub fn danger(&self, status: &Status) -> Option<Cause> {
        let is = |end: &NamedRank, address: &str, rank: Option<u32>| {
            end.worker.address == address && rank.is_none_or(|rank| rank == end.rank)
        };
        let is_out_for = |cause: &Cause| {
            status.broken_pairs.iter().any(|broken| {
                broken.cause == cause.name()
                    && is(&self.prefill, &broken.prefill, broken.prefill_rank)
                    && is(&self.decode, &broken.decode, broken.decode_rank)
            })
        };
        [Cause::KillsDecodes, Cause::Restart].into_iter().find(is_out_for)
    }

    pub fn model(&self) -> Option<&String> {
        self.prefill.worker.models.iter().find(|model| self.decode.worker.models.contains(model))
    }

    /// The proxy refuses a pair that cannot work, so this need not be exact. It only keeps such
    /// pairs from using up the sample.
    fn is_plausible(&self) -> bool {
        let prefill = self.prefill.worker;
        let decode = self.decode.worker;
        prefill.mode == decode.mode
            && (self.model().is_some() || prefill.models.is_empty() || decode.models.is_empty())
    }
}

impl fmt::Display for NamedPair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prefill {} -> decode {}", self.prefill, self.decode)
    }
}

pub fn is_usable(worker: &WorkerStatus) -> bool {
    matches!(worker.state.as_str(), "serving" | "draining")
}

pub fn ranks<'a>(status: &'a Status, role: &str) -> Vec<NamedRank<'a>> {
    let workers = status.workers.iter().filter(|worker| worker.role == role && is_usable(worker));
    workers
        .flat_map(|worker| {
            worker.ranks.iter().map(move |load| NamedRank { worker, rank: load.rank })
        })
        .collect()
}

/// Every rank at least once. Then, up to `most`, every pair of instances, and then any pair.
pub fn choose<'a>(
    prefills: &[NamedRank<'a>],
    decodes: &[NamedRank<'a>],
    most: usize,
) -> Vec<NamedPair<'a>> {
    let all = prefills.iter().flat_map(|prefill| {
        decodes.iter().map(|decode| NamedPair { prefill: *prefill, decode: *decode })
    });
    let mut left: Vec<NamedPair> = all.filter(NamedPair::is_plausible).collect();
    if left.len() <= most {
        return left;
    }
    fastrand::shuffle(&mut left);
    let mut chosen = Vec::new();
    let mut ranks = HashSet::new();
    let mut links = HashSet::new();
    for pass in [Pass::TwoNewRanks, Pass::OneNewRank, Pass::NewLink, Pass::Any] {
        left.retain(|pair| {
            let ends = [pair.prefill, pair.decode].map(|end| (&end.worker.address, end.rank));
            let new_ranks = ends.iter().filter(|end| !ranks.contains(*end)).count();
            let link = ends.map(|(address, _rank)| address);
            let take = match pass {
                Pass::TwoNewRanks => new_ranks == 2,
                Pass::OneNewRank => new_ranks > 0,
                Pass::NewLink => chosen.len() < most && !links.contains(&link),
                Pass::Any => chosen.len() < most,
            };
            if take {
                ranks.extend(ends);
                links.insert(link);
                chosen.push(*pair);
            }
            !take
        });
    }
    chosen
}

#[derive(Clone, Copy)]
enum Pass {
    TwoNewRanks,
    OneNewRank,
    NewLink,
    Any,
}
