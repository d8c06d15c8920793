//! Which prefill and decode instances can work together.

use super::{Instance, Tokenization};
use crate::moriio::Mode;

/// What keeps a prefill and a decode apart. The more else they have in common, the earlier it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    UnreadLayouts,
    Tokenization,
    KvHeads,
    BlockSizes,
    KvTypes,
    Layouts,
    BlockIds,
    UnequalTp,
    IndivisibleTp,
    Models,
    Modes,
}

impl Obstacle {
    pub fn between(prefill: &Instance, decode: &Instance) -> Option<Self> {
        let same_mode = prefill.registration.mode == decode.registration.mode;
        let shares_model = || {
            prefill.profile.models.is_none() || prefill.model_names().any(|x| decode.may_serve(x))
        };
        if same_mode && !shares_model() { Some(Self::Models) } else { to_transfer(prefill, decode) }
    }

    pub fn and_cure(self) -> &'static str {
        match self {
            Self::Models => {
                "they serve different models; give a prefill and a decode the same \
                 --served-model-name"
            }
            Self::Modes => {
                "one is in READ mode and the other in WRITE; give both the same read_mode in \
                 kv_connector_extra_config"
            }
            Self::IndivisibleTp => {
                "neither TP size divides the other; change one --tensor-parallel-size"
            }
            Self::UnequalTp => {
                "unequal TP needs vLLM 0.25 in READ and 0.33 in WRITE; use one TP size, or set \
                 --engine-version if these builds have it"
            }
            Self::BlockIds => {
                "block ids changed shape in vLLM 0.30, and they may be on different sides of it; \
                 run one version on both, or set --engine-version if one is unknown"
            }
            Self::Layouts => {
                "vLLM 0.36 changed the layout of KV, which versions before 0.33 do not convert; upgrade both to 0.33 or later"
            }
            Self::KvTypes => {
                "their KV caches have different types; give both the same --kv-cache-dtype"
            }
            Self::BlockSizes => {
                "their KV blocks have different sizes; give both the same --block-size"
            }
            Self::KvHeads => {
                "in READ, unequal TP needs the same KV heads on each rank, as with MLA; use one TP size, or WRITE"
            }
            Self::Tokenization => {
                "they make different tokens of one chat; give both the same --tokenizer, --chat-template and --default-chat-template-kwargs"
            }
            Self::UnreadLayouts => {
                "their TP sizes differ, and the proxy has yet to read their KV layouts. It must be able to reach each handshake_port"
            }
        }
    }

    /// What `instance` has, of the thing that differs.
    pub fn side_of(self, instance: &Instance) -> String {
        let profile = &instance.profile;
        match self {
            Self::Models => instance.model_names().next().unwrap_or("?").into(),
            Self::Modes => instance.registration.mode.name().into(),
            Self::IndivisibleTp | Self::UnequalTp | Self::KvHeads | Self::UnreadLayouts => {
                format!("TP {}", instance.topology.tp_size())
            }
            Self::BlockIds | Self::Layouts => profile.version.as_deref().unwrap_or("?").into(),
            Self::KvTypes => {
                format!("cache_dtype {}", profile.kv_format.dtype.as_deref().unwrap_or("?"))
            }
            Self::BlockSizes => format!("block_size {}", profile.kv_format.block_size.unwrap_or(0)),
            Self::Tokenization => match profile.tokenization {
                Tokenization::Known { tokens, hash } => {
                    format!("{tokens} tokens, hash {:04x}", hash >> 48)
                }
                _ => "?".into(),
            },
        }
    }
}

/// Why two instances cannot pair.
pub fn mismatch(prefill: &Instance, decode: &Instance) -> Option<&'static str> {
    Obstacle::between(prefill, decode).map(Obstacle::and_cure)
}

/// Why KV cannot pass between two instances, even for a model that both have.
pub fn transfer_mismatch(prefill: &Instance, decode: &Instance) -> Option<&'static str> {
    to_transfer(prefill, decode).map(Obstacle::and_cure)
}

fn to_transfer(prefill: &Instance, decode: &Instance) -> Option<Obstacle> {
    let mode = prefill.registration.mode;
    let prefill_tp = prefill.topology.tp_size();
    let decode_tp = decode.topology.tp_size();
    let bridges_tp = [prefill, decode].iter().all(|side| match mode {
        Mode::Read => side.capabilities.reads_across_unequal_tp,
        Mode::Write => side.capabilities.writes_across_unequal_tp,
    });
    let same_ids = prefill.capabilities.nested_block_ids == decode.capabilities.nested_block_ids;
    if mode != decode.registration.mode {
        Some(Obstacle::Modes)
    } else if !prefill_tp.max(decode_tp).is_multiple_of(prefill_tp.min(decode_tp)) {
        Some(Obstacle::IndivisibleTp)
    } else if prefill_tp != decode_tp && !bridges_tp {
        Some(Obstacle::UnequalTp)
    } else if !same_ids {
        Some(Obstacle::BlockIds)
    } else {
        between_formats(prefill, decode)
    }
}

/// False where one name may stand for the other, as `auto` does for the model's own type.
fn are_other_types(types: [&str; 2]) -> bool {
    let [first, second] = types.map(|name| if name == "fp8_e4m3" { "fp8" } else { name });
    let may_mean = |vague, exact| {
        matches!((vague, exact), ("auto", "bfloat16" | "float16") | ("fp8", "fp8_ds_mla"))
    };
    first != second && !may_mean(first, second) && !may_mean(second, first)
}

/// Only the KV heads tell whether a READ decode survives a prefill of another TP size.
pub fn depends_on_kv_heads(one: &Instance, other: &Instance) -> bool {
    [one, other].iter().all(|x| x.registration.mode == Mode::Read)
        && one.registration.role != other.registration.role
        && one.topology.tp_size() != other.topology.tp_size()
}

/// What an engine has not told is held against nothing. The pair's checks have the last word.
fn between_formats(prefill: &Instance, decode: &Instance) -> Option<Obstacle> {
    fn differ<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> bool {
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs)
    }
    let [ours, theirs] = [&prefill.profile, &decode.profile];
    let misreads = |new: &Instance, old: &Instance| {
        new.capabilities.lays_out_by_head && old.capabilities.ignores_layout
    };
    let types = ours.kv_format.dtype.as_deref().zip(theirs.kv_format.dtype.as_deref());
    let by_heads = depends_on_kv_heads(prefill, decode);
    let tokens = |x| Some(x).filter(|x| matches!(x, Tokenization::Known { .. }));
    let found = [
        (misreads(prefill, decode) || misreads(decode, prefill), Obstacle::Layouts),
        (types.is_some_and(|types| are_other_types(types.into())), Obstacle::KvTypes),
        (differ(ours.kv_format.block_size, theirs.kv_format.block_size), Obstacle::BlockSizes),
        (by_heads && differ(ours.block_bytes, theirs.block_bytes), Obstacle::KvHeads),
        (differ(tokens(ours.tokenization), tokens(theirs.tokenization)), Obstacle::Tokenization),
        (by_heads && ours.block_bytes.and(theirs.block_bytes).is_none(), Obstacle::UnreadLayouts),
    ];
    found.into_iter().find_map(|(is_there, obstacle)| is_there.then_some(obstacle))
}

/// An old READ decode always reads from a prefill's DP rank 0, whichever rank has the blocks.
pub fn collects_from_any_rank(decode: &Instance) -> bool {
    decode.registration.mode == Mode::Write || decode.capabilities.reads_any_dp_rank
}

/// How many of prefill's DP ranks this decode can collect from.
pub fn usable_prefill_ranks(prefill: &Instance, decode: &Instance) -> u32 {
    if collects_from_any_rank(decode) { prefill.ranks } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::super::test_instance;
    use super::*;
    use crate::moriio::Role;

    #[test]
    fn unequal_tp_does_not_pair_in_read_until_both_layouts_have_been_read() {
        let side = |role, tp| test_instance(1, role, "0.36.0", |ping| ping.tp_size = tp);
        let (prefill, mut decode) = (side(Role::Prefill, 4), side(Role::Decode, 8));
        assert_eq!(between_formats(&prefill, &decode), None);
        decode.profile.block_bytes = None;
        assert_eq!(between_formats(&prefill, &decode), Some(Obstacle::UnreadLayouts));
    }

    #[test]
    fn unequal_tp_and_mixed_versions_pair_only_where_safe() {
        for (mode, (prefill, prefill_tp), (decode, decode_tp), pairs) in [
            (Mode::Read, ("0.25.0", 4), ("0.25.0", 8), true),
            (Mode::Read, ("0.35.0", 3), ("0.35.0", 8), false),
            (Mode::Read, ("0.1.dev0", 4), ("0.1.dev0", 8), false),
            (Mode::Read, ("0.1.dev0", 16), ("0.1.dev0", 16), true),
            (Mode::Write, ("0.32.0", 4), ("0.32.0", 8), false),
            (Mode::Write, ("0.33.0", 8), ("0.35.0", 4), true),
            (Mode::Read, ("0.29.0", 8), ("0.30.0", 8), false),
        ] {
            let side = |role, version, tp| {
                test_instance(1, role, version, |ping| (ping.mode, ping.tp_size) = (mode, tp))
            };
            let reason = mismatch(
                &side(Role::Prefill, prefill, prefill_tp),
                &side(Role::Decode, decode, decode_tp),
            );
            assert_eq!(reason.is_none(), pairs, "{mode:?} {prefill} {decode}: {reason:?}");
        }
    }
}
