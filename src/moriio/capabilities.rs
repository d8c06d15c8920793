//! What each vLLM version can do. No other code compares versions.

use std::str::FromStr;

use super::address::Expected;
use super::{Mode, Role};

/// The minor versions `0.oldest` to `0.newest` whose behaviour an engine may have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Versions {
    oldest: u32,
    newest: u32,
}

const FIRST_WITH_CONNECTOR: u32 = 14;
const FIRST_SUPPORTED: u32 = 18;
/// The newest release whose source has been read, and that the real-engine tests run.
const NEWEST_KNOWN: u32 = 36;
const LAST_WITH_LEGACY_PING: u32 = 19;
/// vLLM's releases are further apart than this.
const FEWEST_COMMITS_A_RELEASE: u32 = 300;

/// The number after `dev`, in a development build's version.
fn commits_past_tag(version: &str) -> Option<u32> {
    let public = version.split('+').next()?;
    Some(public.split_once("dev")?.1.trim().parse().unwrap_or(0))
}

impl Versions {
    /// All that the form of its ping says about an engine.
    pub fn of_ping(legacy: bool) -> Self {
        match legacy {
            true => Self { oldest: FIRST_SUPPORTED, newest: LAST_WITH_LEGACY_PING },
            false => Self { oldest: LAST_WITH_LEGACY_PING + 1, newest: u32::MAX },
        }
    }

    /// What to go by, given an engine's `/version` and the operator's `assumed` version.
    ///
    /// A development build is numbered from the last tag that its branch has, which can be
    /// several releases behind its code. So only a release's own number beats the operator's.
    pub fn of_engine(reported: Option<&str>, assumed: Option<Self>) -> Option<Self> {
        let parsed = reported.and_then(|text| text.parse().ok());
        let development = reported.is_some_and(|text| commits_past_tag(text).is_some());
        if development { assumed.or(parsed) } else { parsed.or(assumed) }
    }

    fn since(self, minor: u32) -> bool {
        self.oldest >= minor
    }

    fn may_be(self, first: u32, last: u32) -> bool {
        self.oldest <= last && self.newest >= first
    }
}

impl FromStr for Versions {
    type Err = Expected;

    /// Fails on a version that says nothing, such as the `0.1.dev0` of an untagged build.
    fn from_str(text: &str) -> Result<Self, Expected> {
        let unknown = Expected("a vLLM version from 0.14 on, such as 0.36.0");
        let public = text.trim().trim_start_matches('v').split('+').next().unwrap_or_default();
        let mut parts = public.splitn(3, '.');
        let mut number = || parts.next().and_then(|part| part.parse::<u16>().ok()).ok_or(unknown);
        let minor = u32::from(number()?) * 1000 + u32::from(number()?);
        if minor < FIRST_WITH_CONNECTOR {
            return Err(unknown);
        }
        let patch = parts.next().unwrap_or("0");
        // A development build lies between two releases: 0.24.1.dev5 comes after 0.24.0 and may
        // hold much of 0.25, while 0.24.0rc1 and 0.24.0.dev5 may lack some of 0.24.
        let commits = commits_past_tag(patch);
        let development = commits.is_some();
        let first_patch = patch.starts_with('0') || patch.starts_with("dev");
        let before_release = first_patch && (development || patch.contains("rc"));
        Ok(Self {
            oldest: minor - u32::from(before_release),
            newest: minor + commits.map_or(0, |commits| 1 + commits / FEWEST_COMMITS_A_RELEASE),
        })
    }
}

/// The program that serves an engine's HTTP API.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FrontEnd {
    #[default]
    Python,
    Rust,
}

/// An ability is true only if every possible version has it, and a hazard if any one has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Capabilities {
    /// Matches the legs by `transfer_id`.
    pub supported: bool,
    /// Hazard: it is newer than any release that this table was made from.
    pub is_unknown_release: bool,
    /// Its KV may be laid out by head, where that of the versions before is by token.
    pub lays_out_by_head: bool,
    /// Hazard: it copies KV as it finds it, whatever its peer's layout.
    pub ignores_layout: bool,
    /// Hazard: decode may need checksums that only prefill's reply has.
    pub may_verify_checksums: bool,
    /// Block ids are a list of lists. `None` when that is unknown.
    pub nested_block_ids: Option<bool>,

    /// READ decode pulls from `remote_dp_rank`, not always from rank 0.
    pub reads_any_dp_rank: bool,
    pub reads_across_unequal_tp: bool,
    pub writes_across_unequal_tp: bool,
    /// Takes `remote_hosts` as a list of DP pods.
    pub multi_pod_dp: bool,
    /// Ranks have distinct ports when DP and TP are both above 1.
    pub dp_with_tp: bool,
    /// Hazard: WRITE decode looks for its prefill in the id's decode slot.
    pub write_notifies_decode_slot: bool,
    /// Hazard: WRITE prefill spins for good on a prompt that takes more than one step.
    pub chunked_write_hangs: bool,
    /// Hazard: WRITE decode waits for good for a second transfer, if the prompt is one token.
    pub one_token_write_hangs: bool,

    /// Hazard: prefill frees uncollected blocks after `defer_timeout`.
    pub frees_after_defer_timeout: bool,
    /// Hazard: READ prefill never frees the blocks that a decode has read.
    pub read_never_frees: bool,
    /// Prefill frees the blocks of a transfer whose bare id it is sent.
    pub release_by_id: bool,
    pub release_message: bool,
    /// Prefill survives the release of a transfer that it has already freed.
    pub survives_second_release: bool,
    pub write_failed_message: bool,
    /// Decode may be closed before its first token.
    pub clean_read_abort: bool,
    pub clean_write_abort: bool,
    /// Hazard: a rejected decode leg can kill decode (READ) or a running prefill (WRITE).
    pub read_rejection_may_crash: bool,
    pub write_rejection_may_crash: bool,
    /// Hazard: `min_tokens` masks stop ids without checking that they are in the vocabulary.
    pub unchecked_stop_ids: bool,
    /// Hazard: `min_tokens` with very many stop ids, or with a limit that
    /// `/inference/v1/generate` has to fill in, kills the engine.
    pub min_tokens_may_crash: bool,

    /// Serves a request that has no transfer params. READ prefill always does.
    pub plain_write_prefill: bool,
    pub plain_read_decode: bool,
    pub plain_write_decode: bool,

    /// `/v1/responses` adds `_0` to its id, which kills a prefill that reads nothing but the id.
    pub responses_route: bool,
    pub responses_rank_header: bool,
    /// WRITE prefill survives a leg that ends without handing over.
    pub survives_missed_write: bool,
    /// `/v1/messages` has `min_tokens`. Prefill hands off only if it ends by length, and without
    /// that field it may stop early.
    pub messages_route: bool,
    /// `/v1/messages` has `cache_salt`.
    pub salts_messages: bool,
    pub generate_route: bool,
    /// The connector can measure a prompt that is embeddings and no token ids.
    pub transfers_embeds: bool,
    /// Truncation to fit leaves the same prompt whatever the output limit is.
    pub truncates_apart_from_limit: bool,
    /// A chat's decode leg can carry prefill's token ids, and it checks them, and tokenizes anyway
    /// for `echo` and media. Some earlier versions take the ids with none of that.
    pub reuses_prompt_ids: bool,
    /// A completion's `"max_tokens": null` means the default limit, and not the whole context.
    pub null_limit_is_default: bool,
}

#[cfg(test)]
impl From<Versions> for Capabilities {
    fn from(versions: Versions) -> Self {
        Self::of(versions, FrontEnd::Python)
    }
}

impl Capabilities {
    /// Whether an engine answers correctly without transfer params.
    pub fn serves_plain(&self, role: Role, mode: Mode) -> bool {
        match (role, mode) {
            (Role::Prefill, Mode::Read) => true,
            (Role::Prefill, Mode::Write) => self.plain_write_prefill,
            (Role::Decode, Mode::Read) => self.plain_read_decode,
            (Role::Decode, Mode::Write) => self.plain_write_decode,
        }
    }

    pub fn of(v: Versions, front_end: FrontEnd) -> Self {
        let is_python = front_end == FrontEnd::Python;
        Self {
            supported: v.since(FIRST_SUPPORTED),
            is_unknown_release: v.since(NEWEST_KNOWN + 1),
            lays_out_by_head: v.since(36),
            ignores_layout: !v.may_be(33, u32::MAX),
            may_verify_checksums: v.may_be(36, u32::MAX),
            nested_block_ids: (v.since(30) || !v.may_be(30, u32::MAX)).then_some(v.since(30)),

            reads_any_dp_rank: v.since(27),
            reads_across_unequal_tp: v.since(25),
            writes_across_unequal_tp: v.since(33),
            multi_pod_dp: v.since(28),
            dp_with_tp: v.since(35),
            write_notifies_decode_slot: v.may_be(20, 22),
            chunked_write_hangs: v.may_be(0, 22),
            one_token_write_hangs: v.may_be(0, 31),

            frees_after_defer_timeout: v.may_be(23, u32::MAX),
            read_never_frees: v.may_be(0, 22),
            release_by_id: v.since(23),
            release_message: v.since(24),
            survives_second_release: v.since(28),
            write_failed_message: v.since(33),
            clean_read_abort: v.since(31),
            clean_write_abort: v.since(35),
            read_rejection_may_crash: v.may_be(21, 30),
            write_rejection_may_crash: v.may_be(24, 27),
            unchecked_stop_ids: v.may_be(0, 28),
            min_tokens_may_crash: v.may_be(0, 34),

            plain_write_prefill: v.since(28),
            plain_read_decode: v.since(33),
            plain_write_decode: v.since(32),

            responses_route: v.since(24),
            responses_rank_header: v.since(33),
            survives_missed_write: v.since(28),
            messages_route: v.since(if is_python { 34 } else { 36 }),
            salts_messages: v.since(28),
            generate_route: v.since(29),
            transfers_embeds: v.since(31),
            truncates_apart_from_limit: v.since(33),
            reuses_prompt_ids: v.since(35) && is_python,
            null_limit_is_default: v.since(24),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_ranges() {
        for (text, oldest, newest) in [
            ("0.35.0", 35, 35),
            ("0.21", 21, 21),
            ("v0.27.1+rocm700", 27, 27),
            ("0.24.0rc1", 23, 24),
            ("0.24.1rc1.dev50+gabc", 24, 25),
            ("0.23.1rc1.dev1451+gd02df748b", 23, 28),
            ("1.0.0", 1000, 1000),
        ] {
            assert_eq!(text.parse(), Ok(Versions { oldest, newest }), "{text}");
        }
        for text in ["0.1.dev0", "0.1.dev1+g25a95", "dev", "", "0.0.0"] {
            assert!(text.parse::<Versions>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_unknown_version_has_every_hazard_and_gets_no_frames() {
        let unknown = Capabilities::of(Versions::of_ping(false), FrontEnd::Python);
        assert!(unknown.write_notifies_decode_slot && unknown.read_rejection_may_crash);
        assert!(unknown.write_rejection_may_crash && unknown.frees_after_defer_timeout);
        assert!(!unknown.release_by_id && !unknown.write_failed_message);
        assert_eq!(unknown.nested_block_ids, None);
    }
}
