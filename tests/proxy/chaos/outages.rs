//! Faults that last, one after another under load, with resuming on and no engine spared.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::{join, join_all};
use serde_json::{Value, json};

use super::{CLIENTS, Tally, client, footprint, random_fault};
use crate::sim::{Engine, Fault, LinkCondition};
use crate::support::*;

const INSTANCES: usize = 4;
const DEFER_TIMEOUT: Duration = Duration::from_secs(20);
const REQUESTS_PER_FAULT: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outage {
    /// In WRITE, this loses its pushes.
    DeadPair,
    /// Every pair of one prefill.
    DeadPrefillLinks,
    HungPrefill,
    HungDecode,
    /// Every engine of one role stands still, until all of them count as hung.
    Pause,
    CutStreams,
    Poison,
    Kill,
    RestartOnSamePorts,
}

const OUTAGES: [Outage; 9] = [
    Outage::DeadPair,
    Outage::DeadPrefillLinks,
    Outage::HungPrefill,
    Outage::HungDecode,
    Outage::Pause,
    Outage::CutStreams,
    Outage::Poison,
    Outage::Kill,
    Outage::RestartOnSamePorts,
];

#[derive(Default)]
struct Load {
    tally: Tally,
    sent: Cell<usize>,
    is_over: Cell<bool>,
    longest_wait: Cell<Duration>,
    outage_began: Cell<Option<Instant>>,
}

/// The longest of each, over the times that an outage came.
#[derive(Debug, Default)]
struct Containment {
    times: usize,
    until_out: Duration,
    client_wait: Duration,
}

struct Director<'a> {
    proxy: &'a Proxy,
    prefills: &'a mut Vec<Engine>,
    decodes: &'a mut Vec<Engine>,
    load: &'a Load,
    rng: Rng,
}

fn worker<'a>(status: &'a Value, engine: &Engine) -> &'a Value {
    let mut workers = status["workers"].as_array().unwrap().iter();
    workers.find(|x| x["address"] == engine.address.to_string()).unwrap_or(&Value::Null)
}

fn pairs_out(status: &Value, engine: &Engine) -> usize {
    let name = engine.address.to_string();
    let pairs = status["broken_pairs"].as_array().unwrap().iter();
    pairs.filter(|pair| pair["prefill"] == name || pair["decode"] == name).count()
}

/// Whether clients' requests avoid it. A rank that is ejected first is tried so seldom that the
/// rest of its pairs may never fail often enough to be put out.
fn is_out(status: &Value, engine: &Engine) -> bool {
    let worker = worker(status, engine);
    let rank = &worker["ranks"][0];
    worker["state"] == "down"
        || rank["hung"] == true
        || rank["ejected"] == true
        || pairs_out(status, engine) == INSTANCES
}

impl Director<'_> {
    async fn until(&self, what: &str, condition: impl Fn(&Value) -> bool) {
        eventually(what, async || condition(&self.proxy.workers().await)).await;
    }

    /// Lets requests through, a few of which meet a fault of their own.
    async fn serve(&mut self, requests: usize) {
        let end = self.load.sent.get() + requests;
        while self.load.sent.get() < end {
            let engines = if self.rng.bool() { &*self.prefills } else { &*self.decodes };
            let engine = &engines[self.rng.usize(..INSTANCES)];
            engine.inject(random_fault(&mut self.rng, engine.spec().prefill));
            let next = self.load.sent.get() + REQUESTS_PER_FAULT;
            eventually("requests go on", async || self.load.sent.get() >= next).await;
        }
    }

    async fn restart_the_dead(&mut self) {
        for engine in self.prefills.iter_mut().chain(&mut *self.decodes) {
            if engine.has_crashed() {
                self.proxy.sees(engine, "down").await;
                engine.restart(engine.spec().clone(), self.proxy.discovery).await.unwrap();
                self.proxy.sees(engine, "serving").await;
            }
        }
    }

    /// Returns how long the proxy took to stop using what had failed.
    async fn cause(&mut self, outage: Outage) -> Duration {
        let index = self.rng.usize(..INSTANCES);
        let prefill = &self.prefills[index];
        let decode = &self.decodes[self.rng.usize(..INSTANCES)];
        let mut began = Instant::now();
        let what = &format!("{outage:?} is contained");
        match outage {
            Outage::DeadPair => {
                prefill.set_link(decode, LinkCondition::Dead);
                self.until(what, |status| pairs_out(status, prefill) > 0).await;
            }
            Outage::DeadPrefillLinks => {
                self.decodes
                    .iter()
                    .for_each(|decode| prefill.set_link(decode, LinkCondition::Dead));
                self.until(what, |status| is_out(status, prefill)).await;
            }
            Outage::HungPrefill | Outage::HungDecode => {
                let victim = if outage == Outage::HungPrefill { prefill } else { decode };
                victim.set_hung(true);
                self.until(what, |status| is_out(status, victim)).await;
            }
            Outage::Pause => {
                let engines = if self.rng.bool() { &*self.prefills } else { &*self.decodes };
                let moves = async || self.proxy.metric(r#"retries_total{cause="rank_lost"}"#).await;
                let before = moves().await;
                engines.iter().for_each(|engine| engine.set_hung(true));
                self.until(what, |status| engines.iter().all(|x| is_out(status, x))).await;
                assert_eq!(moves().await, before);
                engines.iter().for_each(|engine| engine.set_hung(false));
            }
            Outage::CutStreams => {
                let earlier = self.proxy.lines_with(&format!("ejected {}", decode.address)).len();
                (0..10_000).for_each(|_| decode.inject(Fault::CutAfter(1)));
                eventually(what, async || {
                    self.proxy.lines_with(&format!("ejected {}", decode.address)).len() > earlier
                })
                .await;
            }
            Outage::Poison => {
                let poison = json!({"prompt": format!("<poison> {}", fresh_prompt())});
                let answer = self.proxy.complete(&poison).await;
                assert!(answer.message().contains("Two engines"), "{answer:?}");
                let engines = self.prefills.iter().chain(&*self.decodes);
                assert!(engines.filter(|engine| engine.has_crashed()).count() <= 2);
            }
            Outage::Kill => {
                let engines =
                    if self.rng.bool() { &mut *self.prefills } else { &mut *self.decodes };
                engines[index].kill().await;
                self.proxy.sees(&engines[index], "down").await;
            }
            Outage::RestartOnSamePorts => {
                let peers =
                    if prefill.spec().read { &mut *self.prefills } else { &mut *self.decodes };
                peers[index].kill().await;
                self.proxy.sees(&peers[index], "down").await;
                peers[index].restart_on_same_ports(self.proxy.discovery).await.unwrap();
                began = Instant::now();
                let peer = &peers[index];
                eventually(what, async || pairs_out(&self.proxy.workers().await, peer) > 0).await;
                let took = began.elapsed();
                self.serve(4 * REQUESTS_PER_FAULT).await;
                let peers = if self.prefills[0].spec().read {
                    &mut *self.prefills
                } else {
                    &mut *self.decodes
                };
                peers[index].kill().await;
                return took;
            }
        }
        began.elapsed()
    }

    async fn mend(&mut self, outage: Outage) {
        for decode in &*self.decodes {
            decode.set_hung(false);
            decode.clear_faults();
            self.prefills.iter().for_each(|prefill| prefill.set_link(decode, LinkCondition::Sound));
        }
        self.prefills.iter().for_each(|prefill| prefill.set_hung(false));
        self.restart_the_dead().await;
        // An ejection that was left over would pass for the next outage's.
        self.until(&format!("nothing is left of {outage:?}"), |status| {
            let mut engines = self.prefills.iter().chain(&*self.decodes);
            status["problems"] == json!([]) && !engines.any(|engine| is_out(status, engine))
        })
        .await;
    }

    async fn direct(&mut self, requests: usize, between: usize) -> BTreeMap<Outage, Containment> {
        let mut found = BTreeMap::<_, Containment>::new();
        for outage in OUTAGES.into_iter().cycle() {
            if found.len() == OUTAGES.len() && self.load.sent.get() >= requests {
                break;
            }
            self.serve(between).await;
            self.load.longest_wait.take();
            self.load.outage_began.set(Some(Instant::now()));
            println!("{outage:?} after {} requests", self.load.sent.get());
            let until_out = self.cause(outage).await;
            self.serve(4 * REQUESTS_PER_FAULT).await;
            self.mend(outage).await;
            let containment = found.entry(outage).or_default();
            containment.times += 1;
            containment.until_out = containment.until_out.max(until_out);
            containment.client_wait = containment.client_wait.max(self.load.longest_wait.get());
        }
        self.load.is_over.set(true);
        found
    }
}

/// `between` is the requests from one outage to the next.
async fn outages(read: bool, requests: usize, between: usize) {
    let defer_flag = format!("--defer-timeout-secs={}", DEFER_TIMEOUT.as_secs());
    let flags = ["--resume-streams", "--max-attempts=8", &defer_flag];
    let specs = (0..INSTANCES).flat_map(|number| {
        [prefill(read), decode(read)].map(|mut spec| {
            (spec.max_model_len, spec.defer_timeout) = (4096, DEFER_TIMEOUT);
            spec.step = Duration::from_millis(1);
            // Half are DP2, and half of those are on two nodes.
            (spec.dp, spec.publishes_events) = (1 + number as u32 % 2, true);
            spec.hosts.extend((number % 4 == 3).then(own_loopback));
            spec
        })
    });
    let mut fleet = Fleet::start(&flags, specs).await;
    let load = Load::default();
    let Fleet { proxy, prefills, decodes, .. } = &mut fleet;
    let proxy = &*proxy;
    let clients = (0..CLIENTS as u64).map(async |seed| {
        let mut rng = Rng::with_seed(seed);
        while !load.is_over.get() {
            let began = Instant::now();
            load.sent.update(|n| n + 1);
            client(proxy, rng.fork(), &load.tally).await;
            // One that an earlier outage held up says nothing of this one.
            if Some(began) > load.outage_began.get() {
                load.longest_wait.update(|longest| longest.max(began.elapsed()));
            }
        }
    });
    let mut director = Director { proxy, prefills, decodes, load: &load, rng: Rng::with_seed(1) };
    let (found, _) = join(director.direct(requests, between), join_all(clients)).await;

    fleet.assert_drained().await;
    // A decode that dies or cannot read releases nothing, which leaves that to `defer_timeout`.
    eventually("no block is pinned", async || fleet.engines().all(|x| x.pinned() == x.expired()))
        .await;
    assert!(fleet.fabric.crashes().iter().all(|reason| reason.contains("poison")));
    let tally = &load.tally;
    println!("read {read}: {} requests, {tally:?}; {}", load.sent.get(), footprint(fleet.pid()));
    found.iter().for_each(|(outage, found)| println!("read {read}: {outage:?} {found:.2?}"));
    assert_eq!(tally.broken.get(), 0);
    // Only a poison request makes two engines die, and only those in flight then can coincide.
    assert!(tally.suspected.get() <= found[&Outage::Poison].times * CLIENTS);
}

#[tokio::test]
async fn a_read_fleet_heals_itself() {
    outages(READ, 0, 200).await;
}

#[tokio::test]
async fn a_write_fleet_heals_itself() {
    outages(WRITE, 0, 200).await;
}

#[tokio::test]
#[ignore = "takes minutes; run it with --release and --nocapture"]
async fn soak_read() {
    outages(READ, 500_000, 16_000).await;
}

#[tokio::test]
#[ignore = "takes minutes; run it with --release and --nocapture"]
async fn soak_write() {
    outages(WRITE, 500_000, 16_000).await;
}
