//! Follows each engine through its restarts.
//!
//! The side that moves the KV, decode in READ and prefill in WRITE, shakes hands with its peer
//! once. It files the result under the peer's host and handshake port for as long as it runs. So it
//! cannot reach a peer that has restarted there.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fault::PairId;
use super::lengths::RecentLengths;
use super::memory::{
    EngineLife, FailedPair, Handshake, MOST_FORGOTTEN_ENGINES, Memory, SavedEngine, SavedPairs,
};
use super::pace::Budget;
use crate::fleet::{
    EngineKey, Health, Instance, Member, RankRef, mismatch, transfer_mismatch, usable_prefill_ranks,
};
use crate::health::check::Verdict;
use crate::moriio::{Host, Mode, Role};

const MOST_HANDSHAKES: usize = 4096;
const LONGEST_HOLD: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct KnownEngine {
    pub instance: Arc<Instance>,
    life: EngineLife,
    /// False once it has been forgotten. It may still come back.
    pub is_member: bool,
    pub is_up: bool,
    pub is_drained: bool,
    /// Those that get no client's transfer until they have been in a check that passes.
    pub new_ranks: BTreeSet<u32>,
    pub budget: Budget,
    /// Of the prompts that a decode was given.
    pub lengths: RecentLengths,
    /// Names the prefix cache that a decode's legs must use, if its own may hold wrong KV.
    pub fresh_cache: Option<u64>,
    /// The first decode that has died as it read from this prefill, since one last did not, and when.
    victim: Option<(EngineKey, Instant)>,
    pub kills_decodes: bool,
    /// When its present life was first seen, if an earlier one was.
    pub restarted: Option<Instant>,
    died: Option<Instant>,
    /// What `/metrics` last said of its start and of its HTTP requests.
    started: Option<u64>,
    http_requests: Option<u64>,
    counts_anew: bool,
    handshakes: BTreeMap<(Host, NonZeroU16), EngineLife>,
}

impl KnownEngine {
    fn handshake_address(&self) -> (Host, NonZeroU16) {
        let kv = &self.instance.transfer_address;
        (kv.host.clone(), kv.handshake)
    }

    fn saved(&self) -> SavedEngine {
        let handshake = |((host, port), life): (&(Host, _), &EngineLife)| Handshake {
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

pub enum LifeChange {
    WentDown,
    Died,
    /// It is back, or its facts or its drain have changed.
    Changed,
    Restarted,
}

/// A peer that its mover knew in an earlier life.
pub struct StaleHandshake {
    pub is_certain: bool,
    /// Only the last run of the proxy saw that life.
    pub is_restored: bool,
}

#[derive(Debug, Default)]
pub struct Lives {
    engines: BTreeMap<EngineKey, KnownEngine>,
    last_life: u64,
    memory: Memory,
    /// Counts the changes that should be saved soon.
    revision: u64,
}

impl Lives {
    pub fn get(&self, key: EngineKey) -> Option<&KnownEngine> {
        self.engines.get(&key)
    }

    pub fn all(&self) -> impl Iterator<Item = &KnownEngine> {
        self.engines.values()
    }

    /// `None` unless the engines have those roles and those ranks.
    pub fn of_pair(&self, id: PairId) -> Option<[&KnownEngine; 2]> {
        let both = [self.get(id.prefill)?, self.get(id.decode)?];
        let [prefill, decode] = both.map(|engine| &engine.instance);
        let roles = [prefill, decode].map(|instance| instance.registration.role);
        let has_ranks =
            id.ranks.is_none_or(|ranks| ranks.0 < prefill.ranks && ranks.1 < decode.ranks);
        (roles == [Role::Prefill, Role::Decode] && has_ranks).then_some(both)
    }

    pub fn are_up(&self, id: PairId) -> bool {
        self.of_pair(id).is_some_and(|both| both.iter().all(|engine| engine.is_up))
    }

    /// A drained engine is left alone, as its operator is waiting for it to be idle.
    pub fn serving(&self, id: PairId) -> Option<[&KnownEngine; 2]> {
        let both = self.of_pair(id).filter(|both| both.iter().all(|x| x.is_up && !x.is_drained))?;
        transfer_mismatch(&both[0].instance, &both[1].instance).is_none().then_some(both)
    }

    pub fn numbers(&self, id: PairId) -> Option<[u64; 2]> {
        Some(self.of_pair(id)?.map(|engine| engine.life.number))
    }

    /// Each pair of a link's ranks, from the turn `first`. Each rank comes up soon.
    pub fn pairs_of(&self, id: PairId, first: u32) -> impl Iterator<Item = [RankRef; 2]> {
        self.serving(id).into_iter().flat_map(move |[prefill, decode]| {
            let prefills = usable_prefill_ranks(&prefill.instance, &decode.instance).max(1);
            let decodes = decode.instance.ranks.max(1);
            let in_turn = move |step: u32| {
                let turn = first.wrapping_add(step);
                (turn % prefills, (turn % prefills + turn / prefills) % decodes)
            };
            let pairs = if id.ranks.is_some() { 1 } else { prefills * decodes };
            let ranks = (0..pairs).map(move |step| id.ranks.unwrap_or(in_turn(step)));
            let at =
                |engine: &KnownEngine, rank| RankRef { instance: engine.instance.clone(), rank };
            ranks.filter(move |x| x.0 < prefills).map(move |x| [at(prefill, x.0), at(decode, x.1)])
        })
    }

    /// With each member that it can pair with.
    pub fn links_of(&self, instance: &Instance) -> Vec<PairId> {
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

    pub fn sync(
        &mut self,
        member: &Member,
        checks_ranks: bool,
        now: Instant,
    ) -> Option<LifeChange> {
        let instance = &member.instance;
        let is_up = member.health == Health::Healthy && instance.defect().is_none();
        match self.engines.get_mut(&instance.key) {
            Some(engine) if !is_up => {
                engine.is_member = true;
                let has_died = std::mem::take(&mut engine.is_up) && member.died > engine.died;
                Some(if has_died { LifeChange::Died } else { LifeChange::WentDown })
            }
            None if !is_up => None,
            Some(engine) if !engine.has_restarted(member) => {
                let has_changed = !engine.is_up
                    || engine.is_drained != member.draining
                    || !Arc::ptr_eq(&engine.instance, instance);
                // More of its nodes have become known.
                engine
                    .new_ranks
                    .extend((engine.instance.ranks..instance.ranks).filter(|_| checks_ranks));
                engine.new_ranks.retain(|rank| *rank < instance.ranks);
                engine.instance = instance.clone();
                engine.started = engine.started.or(instance.profile.started);
                (engine.is_member, engine.is_up) = (true, true);
                engine.is_drained = member.draining;
                engine.died = member.died;
                has_changed.then_some(LifeChange::Changed)
            }
            earlier => {
                let change = earlier.map_or(LifeChange::Changed, |_| LifeChange::Restarted);
                self.begin(member, checks_ranks, now);
                Some(change)
            }
        }
    }

    fn begin(&mut self, member: &Member, checks_ranks: bool, now: Instant) {
        let instance = &member.instance;
        self.last_life = self.last_life.saturating_add(1);
        let earlier = self.engines.get(&instance.key);
        let guessed_after = earlier.filter(|engine| !engine.has_certainly_restarted(instance));
        let last_certain = guessed_after.map_or(self.last_life, |engine| engine.life.last_certain);
        // Its count of requests has not fallen, so it may well still have its handshakes.
        let kept = guessed_after.filter(|engine| engine.http_requests.is_some());
        let handshakes = kept.map(|engine| engine.handshakes.clone()).unwrap_or_default();

        let mut engine = KnownEngine {
            instance: instance.clone(),
            life: EngineLife { number: self.last_life, last_certain },
            started: instance.profile.started,
            http_requests: earlier.and_then(|engine| engine.http_requests),
            counts_anew: false,
            is_member: true,
            is_up: true,
            is_drained: member.draining,
            new_ranks: (0..instance.ranks).filter(|_| checks_ranks).collect(),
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
        self.engines.insert(instance.key, engine);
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

    /// It may still come back. Returns an engine that is dropped for good to make room.
    pub fn remove(&mut self, key: EngineKey) -> Option<EngineKey> {
        let engine = self.engines.get_mut(&key)?;
        (engine.is_member, engine.is_up) = (false, false);
        let forgotten = || self.all().filter(|engine| !engine.is_member);
        (forgotten().count() > MOST_FORGOTTEN_ENGINES).then_some(())?;
        let oldest = forgotten().min_by_key(|engine| engine.life.number)?.instance.key;
        self.engines.remove(&oldest).map(|_| oldest)
    }

    pub fn record_use(&mut self, instance: &Instance, tokens: u64, now: Instant) {
        let Some(engine) = self.engines.get_mut(&instance.key) else { return };
        engine.budget.record_use(now);
        if instance.registration.role == Role::Decode
            && instance.context_length().is_none_or(|most| tokens <= most)
        {
            engine.lengths.record(tokens, now);
        }
    }

    pub fn charge(&mut self, id: PairId, verdict: Verdict, is_repeat: bool, now: Instant) {
        for key in [id.prefill, id.decode] {
            if let Some(engine) = self.engines.get_mut(&key) {
                engine.budget.charge(verdict, is_repeat, now);
            }
        }
    }

    pub fn has_new_rank(&self, id: PairId) -> bool {
        self.of_pair(id).is_some_and(|[prefill, decode]| {
            let usable = usable_prefill_ranks(&prefill.instance, &decode.instance);
            prefill.new_ranks.first().is_some_and(|rank| *rank < usable)
                || !decode.new_ranks.is_empty()
        })
    }

    /// Its ranks have been in a check that holds nothing against them.
    pub fn admit_ranks(&mut self, id: PairId) -> Option<()> {
        let (prefill, decode) = id.ranks?;
        self.engines.get_mut(&id.prefill)?.new_ranks.remove(&prefill);
        self.engines.get_mut(&id.decode)?.new_ranks.remove(&decode);
        Some(())
    }

    pub fn replace_cache(&mut self, decode: EngineKey, name: u64) {
        self.engines.get_mut(&decode).into_iter().for_each(|x| x.fresh_cache = Some(name));
    }

    /// On a model with several kinds of KV, a read that fails kills its decode. So a prefill that
    /// may have killed one is checked before its next transfer, and is out if that kills another.
    /// Returns it, if the hand-off that was `sent` on this link was a read.
    pub fn record_victim(
        &mut self,
        id: PairId,
        sent: Instant,
        now: Instant,
    ) -> Option<Arc<Instance>> {
        let prefill = self.engines.get_mut(&id.prefill)?;
        (prefill.instance.registration.mode == Mode::Read).then_some(())?;
        let (first, died) = *prefill.victim.get_or_insert((id.decode, now));
        prefill.kills_decodes |= first != id.decode && sent >= died;
        prefill.new_ranks.extend(0..prefill.instance.ranks);
        Some(prefill.instance.clone())
    }

    /// While a suspect is checked. A retry that killed the same decode would have it convicted, and
    /// one that met the decode which the check kills would itself be taken for the cause.
    pub fn holds_retries(&self, now: Instant) -> bool {
        let is_recent = |(_, died)| now < died + LONGEST_HOLD;
        let is_suspect =
            |x: &KnownEngine| x.victim.is_some_and(is_recent) && !x.kills_decodes && x.is_up;
        self.engines.values().any(is_suspect)
    }

    /// A decode has read from this prefill, and lives. Only a check began after any conviction for
    /// certain, so only that undoes one. True if it does.
    pub fn acquit(&mut self, prefill: EngineKey, by_check: bool) -> bool {
        let Some(engine) = self.engines.get_mut(&prefill) else { return false };
        engine.victim = None;
        by_check && std::mem::take(&mut engine.kills_decodes)
    }

    fn mover_and_peer(&self, id: PairId) -> Option<(&KnownEngine, &KnownEngine)> {
        let [prefill, decode] = self.of_pair(id)?;
        let reads = prefill.instance.registration.mode == Mode::Read;
        Some(if reads { (decode, prefill) } else { (prefill, decode) })
    }

    pub fn stale_handshake(&self, id: PairId) -> Option<StaleHandshake> {
        let (mover, peer) = self.mover_and_peer(id)?;
        let known = mover.handshakes.get(&peer.handshake_address())?;
        (known.number != peer.life.number).then(|| StaleHandshake {
            is_certain: known.last_certain != peer.life.last_certain,
            is_restored: (1..=self.memory.last_life()).contains(&known.number)
                && peer.restarted.is_none(),
        })
    }

    /// Only a check, with `is_proved`, overrules an earlier handshake.
    pub fn record_handshake(&mut self, id: PairId, is_proved: bool) -> Option<()> {
        let life = self.mover_and_peer(id)?.1.life;
        self.file_handshake(id, life, is_proved)
    }

    /// With a life of the peer that only another replica saw. Lives are numbered from 1.
    pub fn record_stale_handshake(&mut self, id: PairId, is_certain: bool) -> Option<()> {
        let present = self.mover_and_peer(id)?.1.life;
        let last_certain = if is_certain { 0 } else { present.last_certain };
        self.file_handshake(id, EngineLife { number: 0, last_certain }, true)
    }

    fn file_handshake(&mut self, id: PairId, life: EngineLife, overrules: bool) -> Option<()> {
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

    pub fn restore(&mut self, saved: SavedPairs) {
        self.memory = Memory::of(saved);
        self.last_life = self.memory.last_life();
    }

    pub(super) fn take_saved_failures(&mut self, link: PairId) -> Vec<(FailedPair, bool)> {
        self.memory.take_failed(link)
    }

    pub fn saved(&self) -> SavedPairs {
        let mut saved = self.memory.unmet();
        saved.engines.extend(self.all().map(KnownEngine::saved));
        saved
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether every engine has restarted since what was restored was saved.
    pub fn restored_another_fleet(&self, now: Instant) -> bool {
        self.memory.is_of_another_fleet(now)
    }
}
