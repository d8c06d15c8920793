//! Follows each engine through its restarts, and distrusts the pairs that knew it before.
//!
//! The side that moves the KV, decode in READ and prefill in WRITE, shakes hands with its peer
//! once. It files the result under the peer's host and handshake port for as long as it runs. So it
//! cannot reach a peer that has restarted there.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PairBook;
use super::lengths::RecentLengths;
use super::memory::{FailedPair, Handshake, Memory, SavedEngine, SavedPairs};
use super::pace::{Budget, Pace};
use super::trouble::{Cause, PairId, Trouble};
use crate::fleet::{EngineKey, Health, Instance, InstanceId, Member, mismatch};
use crate::moriio::{Host, Mode, Role};

pub(super) const MOST_FORGOTTEN_ENGINES: usize = 1024;
const MOST_HANDSHAKES: usize = 4096;
/// A read that is stuck kills its decode after 30 s, and the death is found soon after.
const READ_TO_DEATH: Duration = Duration::from_secs(45);
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// One run of an engine's process.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Life {
    pub number: u64,
    /// The number of the latest life that is known, and not just guessed, to have been a new one.
    last_certain: u64,
}

#[derive(Debug)]
pub(super) struct Engine {
    pub instance: Arc<Instance>,
    pub life: Life,
    /// False once it has been forgotten. It may still come back.
    pub is_member: bool,
    pub is_up: bool,
    pub is_drained: bool,
    /// Those that get no client's transfer until they have been in a check that passes.
    pub new_ranks: BTreeSet<u32>,
    pub budget: Budget,
    /// Of the prompts that a decode was given.
    pub lengths: RecentLengths,
    /// See `PairBook::cache_of`.
    pub fresh_cache: Option<u64>,
    /// The first decode that has died as it read from this prefill, since one last did not, and when.
    victim: Option<(EngineKey, Instant)>,
    kills_decodes: bool,
    /// When its present life was first seen, if an earlier one was.
    pub restarted: Option<Instant>,
    died: Option<Instant>,
    /// What `/metrics` last said of its start and of its HTTP requests.
    started: Option<u64>,
    http_requests: Option<u64>,
    counts_anew: bool,
    handshakes: BTreeMap<(Host, NonZeroU16), Life>,
}

impl Engine {
    fn handshake_address(&self) -> (Host, NonZeroU16) {
        let kv = &self.instance.registration.kv;
        (kv.host.clone(), kv.handshake)
    }

    fn saved(&self) -> SavedEngine {
        let handshake = |((host, port), life): (&(Host, _), &Life)| Handshake {
            host: host.clone(),
            port: *port,
            life: *life,
        };
        SavedEngine {
            address: self.instance.registration.http.clone(),
            zmq_address: self.instance.registration.kv.to_string(),
            life: self.life,
            started: self.started,
            // Rounded down, or the file would be written at every request.
            http_requests: self.http_requests.and_then(u64::checked_ilog2).map(|log| 1 << log),
            handshakes: self.handshakes.iter().map(handshake).collect(),
            fresh_cache: self.fresh_cache,
            kills_decodes: self.kills_decodes,
        }
    }

    fn take_up(&mut self, saved: SavedEngine) {
        let handshakes = saved.handshakes.into_iter().take(MOST_HANDSHAKES);
        self.handshakes = handshakes.map(|x| ((x.host, x.port), x.life)).collect();
        self.life = saved.life;
        self.http_requests = saved.http_requests;
        self.fresh_cache = saved.fresh_cache;
        self.kills_decodes = saved.kills_decodes;
    }

    fn has_certainly_restarted(&self, instance: &Instance) -> bool {
        // An engine's ping changes only when it restarts, but a table can also be corrected.
        let is_other = self.instance.registration != instance.registration;
        self.counts_anew
            || (is_other && !self.instance.is_listed() && !instance.is_listed())
            || self.started.zip(instance.profile.started).is_some_and(|(old, new)| old != new)
    }

    fn has_restarted(&self, member: &Member) -> bool {
        let was_away = self.instance.id != member.instance.id || self.died != member.died;
        let has_no_start_time = self.started.and(member.instance.profile.started).is_none();
        self.has_certainly_restarted(&member.instance) || (was_away && has_no_start_time)
    }
}

impl PairBook {
    pub fn sync_member(&mut self, member: &Member, now: Instant) {
        let instance = &member.instance;
        let is_up = member.health == Health::Healthy && instance.defect().is_none();
        match self.engines.get_mut(&instance.key) {
            Some(engine) if !is_up => {
                engine.is_member = true;
                let has_died = engine.is_up && member.died > engine.died;
                engine.is_up = false;
                self.next_survey = None;
                if has_died {
                    self.suspect_prefills_of(instance.key, now);
                }
                return;
            }
            None if !is_up => return,
            Some(engine) if !engine.has_restarted(member) => {
                let has_changed = !engine.is_up
                    || engine.is_drained != member.draining
                    || !Arc::ptr_eq(&engine.instance, instance);
                engine.instance = instance.clone();
                engine.started = engine.started.or(instance.profile.started);
                engine.is_member = true;
                engine.is_up = true;
                engine.is_drained = member.draining;
                engine.died = member.died;
                if !has_changed {
                    return;
                }
            }
            _ => self.begin_life(member, now),
        }
        self.links_have_changed();
        let kv = &instance.registration.kv;
        let address = (kv.host.clone(), kv.handshake);
        let has_handshakes =
            self.engines.get(&instance.key).is_some_and(|x| !x.handshakes.is_empty());
        let is_known = || {
            self.engines.values().any(|x| {
                x.handshakes.contains_key(&address) || x.victim.is_some() || x.kills_decodes
            })
        };
        // Finding its partners takes a pass over the fleet's models, which a newcomer seldom needs.
        if self.pace == Pace::Never
            && !self.memory.has_failed_pairs()
            && !has_handshakes
            && !is_known()
        {
            return;
        }
        for id in self.links_of(instance) {
            self.judge_link(id, now);
        }
    }

    /// A count that has fallen shows a restart where there is no start time, as with DP.
    pub fn observe(&mut self, engine: EngineKey, http_requests: Option<u64>) {
        http_requests.into_iter().for_each(|count| self.memory.observe(engine, count));
        if let Some(engine) = self.engines.get_mut(&engine).filter(|_| http_requests.is_some()) {
            engine.counts_anew |= http_requests < engine.http_requests;
            let rounded = |count: Option<u64>| count.map(u64::checked_ilog2);
            self.revision += u64::from(rounded(http_requests) != rounded(engine.http_requests));
            engine.http_requests = http_requests;
        }
    }

    fn begin_life(&mut self, member: &Member, now: Instant) {
        let instance = &member.instance;
        self.lives = self.lives.saturating_add(1);
        let earlier = self.engines.get(&instance.key);
        let guessed_after = earlier.filter(|engine| !engine.has_certainly_restarted(instance));
        let last_certain = guessed_after.map_or(self.lives, |engine| engine.life.last_certain);
        // Its count of requests has not fallen, so it may well still have its handshakes.
        let kept = guessed_after.filter(|engine| engine.http_requests.is_some());
        let handshakes = kept.map(|engine| engine.handshakes.clone()).unwrap_or_default();

        let mut engine = Engine {
            instance: instance.clone(),
            life: Life { number: self.lives, last_certain },
            started: instance.profile.started,
            http_requests: earlier.and_then(|engine| engine.http_requests),
            counts_anew: false,
            is_member: true,
            is_up: true,
            is_drained: member.draining,
            new_ranks: (0..instance.ranks).filter(|_| self.pace != Pace::Never).collect(),
            budget: Budget::default(),
            lengths: RecentLengths::default(),
            fresh_cache: guessed_after.and_then(|engine| engine.fresh_cache),
            victim: None,
            kills_decodes: false,
            restarted: earlier.map(|_| now),
            died: member.died,
            handshakes,
        };
        if let Some(saved) = self.memory.meet(instance, now) {
            engine.take_up(saved);
        }
        if self.engines.insert(instance.key, engine).is_none() {
            return;
        }
        self.links.retain(|id, _| !id.has(instance.key));
        // Wrong text can come from hardware, which no restart mends, so it takes a check to clear.
        self.troubles.retain(|id, trouble| {
            if id.has(instance.key) {
                trouble.due = Some(now);
            }
            let is_prefill = id.prefill == instance.key;
            let rank = id.ranks.map_or(0, |ranks| if is_prefill { ranks.0 } else { ranks.1 });
            !id.has(instance.key)
                || (trouble.cause() == Some(Cause::WrongText) && rank < instance.ranks)
        });
    }

    /// On a model with several kinds of KV, a read that fails kills its decode. So a prefill that
    /// may have killed one is checked before its next transfer, and is out if that kills another.
    fn suspect_prefills_of(&mut self, decode: EngineKey, now: Instant) {
        let unanswered = self.links.iter().filter_map(|(id, link)| {
            let sent = link.last_handoff.filter(|sent| Some(*sent) > link.last_success)?;
            (id.decode == decode && now < sent + READ_TO_DEATH).then_some((id.prefill, sent))
        });
        for (key, sent) in unanswered.collect::<Vec<_>>() {
            let reads = |engine: &&mut Engine| engine.instance.registration.mode == Mode::Read;
            let Some(prefill) = self.engines.get_mut(&key).filter(reads) else { continue };
            let (first, died) = *prefill.victim.get_or_insert((decode, now));
            prefill.kills_decodes |= first != decode && sent >= died;

            prefill.new_ranks.extend(0..prefill.instance.ranks);
            let instance = prefill.instance.clone();
            self.links_have_changed();
            for id in self.links_of(&instance) {
                self.judge_link(id, now);
            }
        }
    }

    /// While a suspect is checked. A retry that killed the same decode would have it convicted, and
    /// one that met the decode which the check kills would itself be taken for the cause.
    pub fn holds_retries(&self, now: Instant) -> bool {
        let is_recent = |(_, died)| now < died + LONGEST_HOLD;
        let is_suspect =
            |x: &Engine| x.victim.is_some_and(is_recent) && !x.kills_decodes && x.is_up;
        self.engines.values().any(is_suspect)
    }

    /// A decode has read from this prefill, and lives.
    pub(super) fn forget_victim(&mut self, prefill: EngineKey) {
        self.engines.get_mut(&prefill).into_iter().for_each(|engine| engine.victim = None);
    }

    /// The same in a check, which unlike a client's request began after any conviction.
    pub(super) fn acquit(&mut self, prefill: EngineKey) {
        self.forget_victim(prefill);
        let Some(engine) = self.engines.get_mut(&prefill) else { return };
        if std::mem::take(&mut engine.kills_decodes) {
            let is_cured = |id: &PairId, x: &Trouble| {
                id.has(prefill) && x.cause() == Some(Cause::KillsDecodes)
            };
            self.troubles.retain(|id, trouble| !is_cured(id, trouble));
            self.links_have_changed();
        }
    }

    pub(super) fn lives_of(&self, id: PairId) -> Option<[u64; 2]> {
        let life = |key| self.engines.get(&key).map(|engine| engine.life.number);
        Some([life(id.prefill)?, life(id.decode)?])
    }

    /// With each member that it can pair with.
    pub(super) fn links_of(&self, instance: &Instance) -> Vec<PairId> {
        let role = instance.registration.role;
        let others = self.engines.values().filter(|x| x.is_member).map(|x| &*x.instance);
        let pairs =
            others.filter(|other| other.registration.role != role).map(|other| match role {
                Role::Prefill => (instance, other),
                Role::Decode => (other, instance),
            });
        let pairs = pairs.filter(|(prefill, decode)| mismatch(prefill, decode).is_none());
        pairs.map(|(prefill, decode)| PairId::between(prefill, decode)).collect()
    }

    fn mover_and_peer(&self, id: PairId) -> Option<(&Engine, &Engine)> {
        let prefill = self.engines.get(&id.prefill)?;
        let decode = self.engines.get(&id.decode)?;
        Some(match prefill.instance.registration.mode {
            Mode::Read => (decode, prefill),
            Mode::Write => (prefill, decode),
        })
    }

    /// It must come before the first member.
    pub fn restore(&mut self, saved: SavedPairs) {
        self.memory = Memory::of(saved);
        self.lives = self.memory.last_life();
    }

    pub fn saved(&self) -> SavedPairs {
        let mut saved = self.memory.unmet();
        saved.engines.extend(self.engines.values().map(Engine::saved));
        let address = |key| Some(self.engines.get(&key)?.instance.registration.http.clone());
        saved.failed_pairs.extend(self.troubles.iter().filter_map(|(id, trouble)| {
            // The rest follow from the engines' handshakes.
            let cause = trouble.cause().filter(|x| *x < Cause::Restart || trouble.due.is_none())?;
            let (prefill, decode) = (address(id.prefill)?, address(id.decode)?);
            Some(FailedPair { prefill, decode, ranks: id.ranks, cause, tokens: trouble.tokens })
        }));
        saved
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn memory_is_of_another_fleet(&self, now: Instant) -> bool {
        self.memory.is_of_another_fleet(now)
    }

    fn restore_failures(&mut self, link: PairId, now: Instant) -> Option<()> {
        for (FailedPair { ranks, cause, tokens, .. }, both_live) in self.memory.take_failed(link) {
            let [prefill, decode] =
                [self.engines.get(&link.prefill)?, self.engines.get(&link.decode)?];
            let Some(id) = PairId::checked(&prefill.instance, &decode.instance, ranks) else {
                continue;
            };
            let may_check = match cause {
                Cause::WrongText => self.pace != Pace::Never || !both_live,
                cause => cause < Cause::Restart,
            };
            self.put_out(id, cause, may_check.then_some(now), now);
            let trouble = self.troubles.get_mut(&id)?;
            trouble.tokens = tokens;
            trouble.is_restored = true;
        }
        Some(())
    }

    fn judge_link(&mut self, id: PairId, now: Instant) -> Option<()> {
        self.restore_failures(id, now);
        let (mover, peer) = self.mover_and_peer(id)?;
        let cause = self.troubles.get(&id).and_then(Trouble::cause);
        let known = mover.handshakes.get(&peer.handshake_address());
        if self.engines.get(&id.prefill)?.kills_decodes {
            if cause != Some(Cause::KillsDecodes) {
                self.put_out(id, Cause::KillsDecodes, None, now);
            }
        } else if let Some(known) = known.filter(|known| known.number != peer.life.number) {
            // A failed push kills the prefill, and a failed read the decode of a hybrid model. So
            // only a restart that is a mere guess is put to a check.
            let is_certain = known.last_certain != peer.life.last_certain;
            let is_restored =
                (1..=self.memory.last_life()).contains(&known.number) && peer.restarted.is_none();
            if cause != Some(Cause::Restart) {
                self.put_out(id, Cause::Restart, (!is_certain).then_some(now), now);
                self.troubles.get_mut(&id)?.is_restored = is_restored;
            }
        }
        self.links.entry(id).or_default();
        Some(())
    }

    /// Only a check, with `is_proved`, overrules an earlier handshake.
    pub(super) fn record_handshake(&mut self, id: PairId, is_proved: bool) -> Option<()> {
        let life = self.mover_and_peer(id)?.1.life;
        self.file_handshake(id, life, is_proved)
    }

    /// With a life of the peer that only a sibling saw. Lives are numbered from 1.
    pub(super) fn record_stale_handshake(&mut self, id: PairId, is_certain: bool) -> Option<()> {
        let present = self.mover_and_peer(id)?.1.life;
        let last_certain = if is_certain { 0 } else { present.last_certain };
        self.file_handshake(id, Life { number: 0, last_certain }, true)
    }

    fn file_handshake(&mut self, id: PairId, life: Life, overrules: bool) -> Option<()> {
        let (mover, peer) = self.mover_and_peer(id)?;
        let address = peer.handshake_address();
        let mover = mover.instance.key;
        let handshakes = &mut self.engines.get_mut(&mover)?.handshakes;
        if overrules || !handshakes.contains_key(&address) {
            if handshakes.len() >= MOST_HANDSHAKES {
                handshakes.pop_first();
            }
            self.revision += u64::from(handshakes.insert(address, life) != Some(life));
        }
        Some(())
    }

    pub fn remove_member(&mut self, id: InstanceId) {
        let Some(engine) = self.engines.values_mut().find(|x| x.instance.id == id) else { return };
        engine.is_member = false;
        engine.is_up = false;
        let key = engine.instance.key;
        self.urgent.retain(|id, _| !id.has(key));
        self.next_survey = None;
        // The rest is worked out again if it comes back.
        self.troubles.retain(|id, x| !id.has(key) || x.cause() == Some(Cause::WrongText));
        let forgotten = || self.engines.values().filter(|engine| !engine.is_member);
        if forgotten().count() > MOST_FORGOTTEN_ENGINES
            && let Some(oldest) = forgotten().min_by_key(|engine| engine.life.number)
        {
            self.drop_engine(oldest.instance.key);
        }
    }

    fn drop_engine(&mut self, key: EngineKey) {
        self.engines.remove(&key);
        self.links.retain(|id, _| !id.has(key));
        self.troubles.retain(|id, _| !id.has(key));
    }
}
