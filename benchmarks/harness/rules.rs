//! Each rule of the scheduler, and what turns it off.

use std::time::Duration;

use crate::schedule::{AppendOnDecode, Options};

pub type Rule = (&'static str, fn(&mut Options));

pub const RULES: [Rule; 35] = [
    ("Weight of recomputing", |x| x.params.recompute_weight = 1),
    ("Hot prefixes", |x| x.params.hot_requests = 0),
    ("Prompts in flight", |x| x.params.prompts_in_flight = 0),
    ("Homes", |x| (x.params.first_retention, x.params.retention_weight) = (0.0, 0.0)),
    ("Learnt retention", |x| x.params.retention_weight = 0.0),
    ("Correcting the index", |x| x.params.index_correction = 0.0),
    ("Windows", |x| (x.params.first_window, x.params.narrowing) = (1e15, 1.0)),
    ("Batches in a window", |x| x.params.batches_in_window = 0.0),
    ("Progress of a prompt", |x| x.params.progress = 0.0),
    ("Wide windows for like sizes", |x| x.params.varied = 1e-9),
    ("Surplus of a long queue", |x| x.params.surplus_share = 0.0),
    ("Bound on a bulk surplus", |x| x.params.most_bulk_surplus = u64::MAX),
    ("Shortest first", |x| x.params.ageing = 0.0),
    ("Looking ahead", |x| x.params.look_ahead = 1),
    ("Waiting for a short backlog", |x| x.params.margin_to_wait = 1 << 20),
    ("Claims", |x| x.params.claim_weight = 0),
    ("Longest wait", |x| x.params.longest_wait = Duration::from_secs(86_400)),
    ("Room in KV", |x| x.params.kv_share = f64::INFINITY),
    ("Shared openings", |x| x.params.fewest_shared_blocks = usize::MAX),
    ("Guessed batch limit", |x| x.params.batch_limit_kept = Duration::ZERO),
    ("Learnt token scale", |x| x.params.fewest_telling_tokens = u64::MAX),
    ("Slack for a pair's home", |x| x.params.pair_slack = 0),
    ("Slack for an append's home", |x| x.params.append_slack = 0),
    ("Appending", |x| x.append_on_decode = AppendOnDecode::Never),
    ("Proving a second turn", |x| x.params.most_read_again = 0),
    ("Foreseeing eviction", |x| x.params.evictions_foreseen = 0),
    ("Counting output on a decode", |x| x.params.loose_span = u64::MAX),
    ("Delay budget", |x| x.params.share_of_a_stream = 1e9),
    ("Shared stalls", |x| x.params.sharing = 0.0),
    ("Lockstep of prefills", |x| x.params.lockstep_tokens = 0),
    ("Price of delay", |x| x.params.last_price = 0.0),
    ("Weighting delay by streams", |x| x.params.busy_streams = 1),
    ("Drift of costs", |x| x.params.drift = 0.0),
    ("Giving up a wrong guess", |x| (x.params.patience, x.params.miss_back_off) = (1e6, 1.0)),
    ("Agreeing when cut off", |x| x.params.returns_to_agree = 2.0),
];
