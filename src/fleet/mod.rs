//! Who is registered, how healthy each is, and which can pair. No I/O, and no clock of its own.

mod address_rules;
mod drains;

mod engine_report;
mod gone;
mod habits;
mod instance;
mod key_source;
mod member;
mod no_pair;
mod pairing;
mod problems;
mod rank;
mod registry;
mod rivals;

pub use address_rules::{AddressRules, AllowList, ForbiddenAddress};
pub use drains::{DrainOrder, SavedDrain, Service};

pub use engine_report::{CacheCounts, EngineReport, KvCapacity, KvFormat, RankReport};
pub use gone::Gone;
pub use instance::{
    Addresses, EngineFlags, EngineKey, Instance, InstanceId, InstanceSettings, Model, Profile,
    Tokenization,
};
pub use key_source::KeySource;
pub use member::{Health, Member, Outage};
pub use no_pair::why_no_pair;
pub use pairing::{
    collects_from_any_rank, depends_on_kv_heads, mismatch, transfer_mismatch, usable_prefill_ranks,
};
pub use problems::{Problem, name_a_few};
pub use rank::{RankId, RankRef};
pub use registry::Fleet;
pub use rivals::PING_SILENCE;

#[cfg(test)]
pub use instance::tests::instance as test_instance;
