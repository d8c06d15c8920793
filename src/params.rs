//! Every tuned constant of routing. `docs/design/scheduler.md` says how to measure what each rule gains.

use std::time::Duration;

macro_rules! params {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr,)*) => {
        #[derive(Debug, Clone, Copy)]
        pub struct Params { $($(#[$doc])* pub $name: $type,)* }

        impl Default for Params {
            fn default() -> Self { Self { $($name: $value,)* } }
        }
    };
}

params! {
    /// Tokens of backlog that an uncached one is worth, as it also delays everyone behind it.
    recompute_weight: u64 = 8,
    /// A prefix is hot if this many of the latest requests end their match there, out of as many
    /// for each rank. It then has more traffic than one rank should carry.
    hot_requests: usize = 8,
    /// The prompts in flight that a lookup reads. An older one is not found until it is over.
    prompts_in_flight: usize = 64,
    /// The share of a prefix that a rank keeps after its index has forgotten it, until replies say.
    first_retention: f64 = 0.5,
    /// The weight of the latest reply in that share.
    retention_weight: f64 = 0.25,
    /// The share of an index's capacity by which one reply moves its point of forgetting.
    index_correction: f64 = 1.0 / 32.0,

    /// Tokens. Two of the largest batches in common use.
    first_window: f64 = 131_072.0,
    /// Tokens. Enough to hide the round trip and the tokenizer.
    narrowest_window: f64 = 512.0,
    /// What a window is multiplied by when a step leaves work behind.
    narrowing: f64 = 0.25,
    /// The same, when none does and requests wait in the proxy.
    widening: f64 = 1.05,
    /// The running batch, the next one, and room to find out that batches can be larger.
    batches_in_window: f64 = 3.0,
    /// A reply that takes this share of what its size explains shared a step with the one before.
    same_step: f64 = 0.25,
    /// The weight that a rank's speed keeps from one step to the next.
    speed_memory: f64 = 0.9,
    /// Tokens a second, until a reply has shown the speed. Most engines are faster.
    assumed_speed: f64 = 4000.0,
    /// The share of that speed at which the oldest prompt is taken to advance.
    progress: f64 = 1.0,
    /// Requests that differ from their mean by this share of it are worth holding back to reorder.
    varied: f64 = 0.5,
    /// The share of a long queue that may go to the engines, so that it fills their batches.
    surplus_share: f64 = 0.5,
    /// Tokens of that, if others are meant to pass them. It is a step of vLLM's usual size.
    most_bulk_surplus: u64 = 8192,

    /// Smaller requests pass one until each rank has done this many times its tokens.
    ageing: f64 = 1.0,
    /// The share of tokens that goes to the oldest requests, whatever their priority.
    share_of_the_overtaken: f64 = 0.1,
    /// How many requests down a queue to look for one that suits an open rank.
    look_ahead: usize = 64,
    /// A request that waits for a closed rank thinks again when it opens, or after this long.
    rethink_after: Duration = Duration::from_millis(100),
    /// Waiting can leave a batch short. So a closed rank with no prefix is waited for only if the
    /// open ones have this many times its backlog.
    margin_to_wait: u64 = 2,
    /// What a token that waits for a closed rank adds to its backlog.
    claim_weight: u64 = 1,
    /// For a better rank, unless it has the prefix and is working. To recompute a long prefix slows
    /// all that wait, so that they give up theirs too, and the fleet collapses.
    longest_wait: Duration = Duration::from_secs(10),

    /// The share of a decode's KV that requests may be expected to fill.
    kv_share: f64 = 1.0,
    /// Blocks. Requests that share less than these 4 KiB save a decode little room.
    fewest_shared_blocks: usize = 16,
    /// A rank that is kept to a guess at its batch can never show that it was too low.
    batch_limit_kept: Duration = Duration::from_secs(60),
    /// In a shorter prompt, the template's own tokens outweigh the text.
    fewest_telling_tokens: u64 = 256,
    /// A turn that gets a pair keeps its decode while that leads the lightest by this many turns.
    pair_slack: u64 = 1,
    /// The same for one that may be appended, beyond twice the lightest. It loses far more by moving.
    append_slack: u64 = 8,

    /// Bytes. Reading a prompt again, to prove a second turn, holds up its thread for a millisecond.
    most_read_again: u64 = 2 << 20,
    /// Blocks. A hand-off of less than these 4 KiB costs next to nothing.
    fewest_held_blocks: usize = 16,
    /// Tokens that no prompt will use again still push others out of a decode, this many at a time.
    loose_span: u64 = 4096,
    /// A prompt with more older ones than this is taken to be safe from eviction.
    evictions_foreseen: usize = 256,
    /// The share of a decode's time that appends may take. Slower streams overlap more, which slows
    /// them again, so a token takes up to about a tenth longer.
    share_of_time: f64 = 1.0 / 16.0,
    /// The share of a stream of the usual length that a burst of appends may add to it.
    share_of_a_stream: f64 = 1.0 / 8.0,
    /// The seconds that the last second of that budget must save.
    last_price: f64 = 8.0,
    /// What another rank's prompt costs a short one on a DP prefill: the rest of a step of vLLM's
    /// usual size, and one more.
    lockstep_tokens: u64 = 12_288,
    /// The share of an append that is free, of what overlaps another rank's.
    sharing: f64 = 1.0,
    /// From this many streams on, a delay counts in full. A nearly idle decode delays few.
    busy_streams: u64 = 8,
    /// A decode's costs are learnt only from turns that it is given. So each other turn moves them
    /// this far back to the prefill's, and one slow reply does not stop it for good.
    drift: f64 = 1.0 / 64.0,
    /// An appended turn is given this many times as long as it should take, and a second more.
    patience: f64 = 3.0,
    /// Each further miss of a decode's cache sends this many times more turns to pairs.
    miss_back_off: f64 = 4.0,

    /// The share of the target for a token's time that ranks are kept to. Streams differ around it.
    aim: f64 = 0.85,
    /// From this share of that on, a decode's batch is bounded.
    near_the_aim: f64 = 0.6,
    /// A prefill is sent more while its backlog is under this share of the strictest TTFT target.
    backlog_of_target: f64 = 0.15,
    /// A request that has waited for this share of its slack gives way to others. It needs the rest
    /// for that backlog and the hand-off.
    wait_of_slack: f64 = 0.25,
    /// The share of a decode's room that such requests may fill, so that the others find some at once.
    room_for_the_late: f64 = 0.8,
    /// The share of a usual stream's slack that one prompt may take, on a decode that is lent.
    loan_of_slack: f64 = 0.25,
    /// The sequences that a prefill first generates for, and the factor by which they may grow.
    trial_sequences: f64 = 3.0,

    /// A replica sees its own room first, and could keep it all. So a queue that stands still while
    /// each other replica starts this many prefills takes a turn.
    passed_over_after: usize = 4,
    /// A hash balances load badly. So replicas that are cut off follow one only while this share of
    /// prompts continue a conversation.
    returns_to_agree: f64 = 1.0 / 8.0,
}
