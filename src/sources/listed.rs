//! Keeps the fleet in step with the `[[instance]]` tables, which a reload can change.
//!
//! A ping comes from the engine itself, and a table from someone's notes on it. So a table never
//! replaces what an engine that still pings has said.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use super::registrar::Registrar;
use super::rejections::Refusal;
use super::resolve::resolve;
use crate::config::Config;
use crate::fleet::{Addresses, InstanceId, InstanceSettings, Member, PING_SILENCE};
use crate::moriio::{HttpAddress, Registration};

const SYNC_EVERY: Duration = Duration::from_millis(500);
const MOST_LOOKUPS: usize = 64;

/// What a table with a role says, and since when it has said so.
struct Listing {
    registration: Registration,
    since: Instant,
}

/// A member that only its table vouches for.
struct Unheard {
    /// The member's `last_ping`, which stays at the time of its registration until it pings.
    registered: Instant,
    /// Its table is gone, and it was drained for that and not by an operator.
    is_retiring: bool,
}

/// A registration to make, once its names are resolved.
struct ListingChange {
    registration: Registration,
    settings: Option<InstanceSettings>,
    /// The id and the last ping of the member that it replaces.
    replaces: Option<(InstanceId, Instant)>,
    is_from_table: bool,
}

pub struct Listed {
    registrar: Registrar,
    listings: HashMap<HttpAddress, Listing>,
    unheard: HashMap<HttpAddress, Unheard>,
}

fn identity(member: &Member) -> (InstanceId, Instant) {
    (member.instance.id, member.last_ping)
}

impl Listed {
    pub fn new(registrar: Registrar) -> Self {
        Self { registrar, listings: HashMap::new(), unheard: HashMap::new() }
    }

    pub async fn run(mut self) {
        let discovery = self.registrar.discovery.clone();
        loop {
            let config = discovery.config.get();
            self.read_tables(&config);
            self.review_unheard();
            let lookups = self.changes(&config).into_iter().map(|change| {
                let discovery = discovery.clone();
                async move {
                    let settings = change.settings.as_ref();
                    let addresses = resolve(&discovery, &change.registration, settings).await;
                    (change, addresses)
                }
            });
            let mut resolved = stream::iter(Vec::from_iter(lookups)).buffer_unordered(MOST_LOOKUPS);
            while let Some((change, addresses)) = resolved.next().await {
                let address = change.registration.http.clone();
                if let Err(refusal) = addresses.and_then(|all| self.apply(change, all)) {
                    self.report(&address, &refusal);
                }
            }
            tokio::time::sleep(SYNC_EVERY).await;
        }
    }

    fn read_tables(&mut self, config: &Config) {
        let mut earlier = std::mem::take(&mut self.listings);
        for registration in config.instances.iter().filter_map(|table| table.listing.clone()) {
            let same =
                earlier.remove(&registration.http).filter(|x| x.registration == registration);
            let listing = same.unwrap_or(Listing { registration, since: Instant::now() });
            self.listings.insert(listing.registration.http.clone(), listing);
        }
    }

    /// Retires those whose tables are gone, and lets go of those that have pinged or left.
    fn review_unheard(&mut self) {
        let discovery = &self.registrar.discovery;
        let fleet = &discovery.fleet;
        self.unheard.retain(|address, unheard| {
            let member = fleet.member_at(address);
            let member = member.filter(|member| member.last_ping == unheard.registered);
            if let Some(member) = member.as_ref().filter(|_| !self.listings.contains_key(address)) {
                // Requests take a forgotten instance for a dead one, so it is drained first.
                unheard.is_retiring |= !member.draining;
                fleet.change_member(&member.instance, |member| member.draining = true);
                let loads = discovery.placer.loads(member.instance.id);
                if loads.iter().any(|rank| rank.requests > 0) {
                    return true;
                }
                tracing::info!("forgetting {address}: it is no longer listed");
                fleet.forget(&member.instance);
            }
            // A drain outlives its member, and this one must not meet the engine when it is back.
            if std::mem::take(&mut unheard.is_retiring) {
                fleet.undo_own_drain(address);
            }
            member.is_some() && self.listings.contains_key(address)
        });
    }

    fn overrules(&self, listing: &Listing, member: &Member) -> bool {
        let has_stopped_pinging =
            member.last_ping < listing.since && member.last_ping.elapsed() > PING_SILENCE;
        listing.registration != member.instance.registration
            && (has_stopped_pinging || self.unheard.contains_key(&listing.registration.http))
    }

    fn changes(&self, config: &Config) -> Vec<ListingChange> {
        let tables: HashMap<_, _> = config.instances.iter().map(|x| (&x.address, x)).collect();
        let change =
            |registration: &Registration, member: Option<&Member>, is_from_table| ListingChange {
                registration: registration.clone(),
                settings: tables.get(&registration.http).copied().cloned(),
                replaces: member.map(identity),
                is_from_table,
            };
        let mut absent: HashMap<_, _> = self.listings.iter().collect();
        let mut changes = Vec::new();
        self.registrar.discovery.fleet.read(|fleet| {
            for member in fleet.members() {
                let registration = &member.instance.registration;
                let is_unheard = self.unheard.contains_key(&registration.http);
                match absent.remove(&registration.http) {
                    Some(listing) if self.overrules(listing, member) => {
                        changes.push(change(&listing.registration, Some(member), true));
                    }
                    // It is retiring.
                    None if is_unheard => {}
                    _ if member.instance.follows(tables.get(&registration.http).copied()) => {}
                    _ => changes.push(change(registration, Some(member), is_unheard)),
                }
            }
        });
        changes.extend(absent.values().map(|listing| change(&listing.registration, None, true)));
        changes
    }

    fn apply(&mut self, change: ListingChange, addresses: Vec<Addresses>) -> Result<(), Refusal> {
        let fleet = &self.registrar.discovery.fleet;
        let address = change.registration.http.clone();
        // A ping may have come while the names were looked up. The next round takes it into account.
        let is_current = fleet.member_at(&address).as_ref().map(identity) == change.replaces;
        let Some(first) = addresses.into_iter().next().filter(|_| is_current) else {
            return Ok(());
        };
        let instance =
            self.registrar.register(change.registration, change.settings.as_ref(), first)?;
        let role = instance.registration.role.name();
        tracing::info!("read the table of {role} {address}; waiting for its /health");
        let registered = fleet.read_member(&instance, |member| member.last_ping);
        if let Some(registered) = registered.filter(|_| change.is_from_table) {
            self.unheard.insert(address, Unheard { registered, is_retiring: false });
        }
        Ok(())
    }

    fn report(&self, address: &HttpAddress, refusal: &Refusal) {
        let source = format!("the [[instance]] table of {address}");
        if self.registrar.discovery.rejections.lock().record(&source, refusal, Instant::now()) {
            tracing::warn!("cannot use {source} yet: {refusal}; {}", refusal.cure());
        }
    }
}
