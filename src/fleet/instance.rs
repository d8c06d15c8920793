//! All that is known of one instance. It never changes: new facts make a new value.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::habits::Habits;
use super::{KeySource, KvCapacity, KvFormat};
use crate::moriio::{
    Capabilities, DEFAULT_DEFER_TIMEOUT, FrontEnd, Host, HttpAddress, KvAddress, LearntNodes, Mode,
    Registration, Role, Topology, Versions,
};

/// Names one registration. A ping that differs from the last gets a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct InstanceId(pub u64);

/// Names an HTTP address, and so an engine through all its restarts and on every replica. It is a
/// hash, which can be matched with a member of the fleet but never dialled.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct EngineKey(u64);

impl EngineKey {
    pub fn at(address: &HttpAddress) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(address.to_string().as_bytes()))
    }
}

/// What the operator says of an instance, in an `[[instance]]` table.
#[derive(Debug, Clone)]
pub struct InstanceSettings {
    pub address: HttpAddress,
    pub hosts: Vec<Host>,
    pub usable_dp_ranks: Option<NonZeroU32>,
    /// What its ping would say, if the table has a role.
    pub listing: Option<Registration>,
}

impl InstanceSettings {
    pub fn lists(&self, registration: &Registration) -> bool {
        self.listing.as_ref() == Some(registration)
    }
}

fn topology(
    registration: &Registration,
    settings: Option<&InstanceSettings>,
    profile: &Profile,
) -> Topology {
    Topology::new(registration, settings.map_or(&[], |settings| &settings.hosts), &profile.nodes)
}

fn ranks_a_server(
    layout: &Topology,
    settings: Option<&InstanceSettings>,
    profile: &Profile,
) -> u32 {
    let configured = settings.and_then(|settings| settings.usable_dp_ranks).map(NonZeroU32::get);
    let learnt = profile.has_server_a_node.then(|| layout.dp_size_local());
    configured.or(learnt).unwrap_or(u32::MAX).min(layout.dp_size())
}

/// The addresses that passed the address rules. Nothing else is dialled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Addresses {
    pub http: SocketAddr,
    /// The head, or the hosts that were declared. `None` for a name that only the engines can resolve.
    pub nodes: Vec<Option<IpAddr>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Deserialize)]
pub struct Model {
    pub id: String,
    pub max_model_len: Option<u64>,
    /// The base model of a LoRA adapter.
    pub parent: Option<String>,
}

/// Those of an engine's flags that the proxy must keep to. Only development mode shows them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EngineFlags {
    pub defer_timeout: Option<Duration>,
    pub max_sequences: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Tokenization {
    #[default]
    Unknown,
    Known {
        tokens: usize,
        hash: u64,
    },
    /// Its template prints the date or the time, so it says nothing against any other's.
    Varies,
}

impl Tokenization {
    /// What is known once the same engine has been asked again.
    pub fn then(self, next: Self) -> Self {
        match (self, next) {
            (Self::Unknown, known) | (known, Self::Unknown) => known,
            _ if self == next => self,
            _ => Self::Varies,
        }
    }
}

/// What an instance's HTTP server says of it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Profile {
    pub version: Option<String>,
    /// `None` when the list needs a key that the proxy lacks.
    pub models: Option<Vec<Model>>,
    /// It answers 401 to the key that every request would carry.
    pub refused_key: Option<KeySource>,
    pub front_end: FrontEnd,
    pub capacity: KvCapacity,
    pub kv_format: KvFormat,
    /// What its handshake port says of a block. It is asked only if a partner has another TP size.
    pub block_bytes: Option<u64>,
    /// What its template and tokenizer make of one fixed chat.
    pub tokenization: Tokenization,
    /// `None` until `/server_info` has answered, or has turned out not to exist.
    pub flags: Option<EngineFlags>,
    pub speculates: bool,
    /// Tells one run of its process from the next.
    pub started: Option<u64>,
    pub nodes: LearntNodes,
    /// As with vLLM's hybrid or external DP load balancing.
    pub has_server_a_node: bool,
    /// How many nodes after the head, in order, have such a server that answers.
    pub other_servers: u32,
}

#[derive(Debug)]
pub struct Instance {
    pub id: InstanceId,
    pub key: EngineKey,
    pub registration: Registration,
    /// Its table, as it was when the instance registered.
    pub settings: Option<InstanceSettings>,
    pub topology: Topology,
    /// How many DP ranks, from the first, can be given requests.
    pub ranks: u32,
    /// How many of them one HTTP server takes.
    pub ranks_a_server: u32,
    /// What a peer is told, and so the name under which that keeps its handshakes.
    pub transfer_address: KvAddress,
    pub addresses: Addresses,
    /// Its HTTP address, for the `Host` header, logs and labels.
    pub authority: HeaderValue,
    pub profile: Profile,
    pub version_known: bool,
    pub capabilities: Capabilities,
    pub habits: Arc<Habits>,
}

impl Instance {
    /// `assumed` is the operator's `engine_version`.
    pub fn new(
        id: InstanceId,
        registration: Registration,
        settings: Option<&InstanceSettings>,
        addresses: Addresses,
        profile: Profile,
        assumed: Option<Versions>,
    ) -> Self {
        let known = Versions::of_engine(profile.version.as_deref(), assumed);
        let key = EngineKey::at(&registration.http);
        let authority = HeaderValue::try_from(registration.http.to_string());
        let topology = topology(&registration, settings, &profile);
        let ranks_a_server = ranks_a_server(&topology, settings, &profile);
        // Its prefills must be told the node of each rank.
        let is_written = (registration.role, registration.mode) == (Role::Decode, Mode::Write);
        let reachable = if is_written { topology.located_ranks() } else { topology.dp_size() };
        // A WRITE prefill shakes hands with all the ranks that it is told of, once for each name.
        // So the name must change when more nodes become known.
        let is_renamed =
            is_written && topology.is_multi_pod() && registration.node_hosts.is_empty();
        let host = topology.hosts().last().filter(|_| is_renamed).unwrap_or(&registration.kv.host);
        Self {
            id,
            key,
            transfer_address: KvAddress { host: host.clone(), ..registration.kv },
            topology,
            ranks: reachable.min(ranks_a_server * (1 + profile.other_servers)),
            ranks_a_server,
            settings: settings.cloned(),
            addresses,
            authority: authority.unwrap_or(HeaderValue::from_static("engine")),
            version_known: known.is_some(),
            capabilities: Capabilities::of(
                known.unwrap_or(Versions::of_ping(registration.legacy)),
                profile.front_end,
            ),
            profile,
            habits: Arc::default(),
            registration,
        }
    }

    /// Whether `settings` would give it the hosts and the ranks that it has.
    pub fn follows(&self, settings: Option<&InstanceSettings>) -> bool {
        self.topology == topology(&self.registration, settings, &self.profile)
            && self.ranks_a_server == ranks_a_server(&self.topology, settings, &self.profile)
    }

    /// `None` for a node that is unknown, or whose name only the engines can resolve.
    pub fn node_address(&self, node: usize) -> Option<IpAddr> {
        let learnt = || self.topology.hosts().get(node)?.ip();
        self.addresses.nodes.get(node).copied().unwrap_or_else(learnt)
    }

    /// Whether each of its nodes takes requests only for its own ranks.
    pub fn has_server_a_node(&self) -> bool {
        self.ranks_a_server == self.topology.dp_size_local()
            && self.ranks_a_server < self.topology.dp_size()
    }

    /// The HTTP server of a node. All have the head's port.
    pub fn server_on(&self, node: usize) -> Option<SocketAddr> {
        let head = self.addresses.http;
        if node == 0 {
            Some(head)
        } else {
            Some(SocketAddr::new(self.node_address(node)?, head.port()))
        }
    }

    /// Those that are in use, with the head's first.
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        (0..=self.profile.other_servers as usize).filter_map(|node| self.server_on(node))
    }

    /// The HTTP server that takes a DP rank's requests, and the rank's number there.
    pub fn server_of(&self, rank: u32) -> (SocketAddr, u32) {
        let server = self.server_on((rank / self.ranks_a_server) as usize);
        (server.unwrap_or(self.addresses.http), rank % self.ranks_a_server)
    }

    /// Whether it registered just as its table says.
    pub fn is_listed(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.lists(&self.registration))
    }

    pub fn name(&self) -> &str {
        self.authority.to_str().unwrap_or_default()
    }

    pub fn model_names(&self) -> impl Iterator<Item = &str> {
        self.profile.models.iter().flatten().map(|model| model.id.as_str())
    }

    /// Its first name, as in vLLM's own metrics. Empty if the list of models is hidden.
    pub fn base_model(&self) -> &str {
        let base = self.profile.models.iter().flatten().find(|model| model.parent.is_none());
        base.map_or("", |model| &model.id)
    }

    pub fn may_serve(&self, model: &str) -> bool {
        self.profile.models.is_none() || self.model_names().any(|name| name == model)
    }

    pub fn has_adapter(&self, name: &str) -> bool {
        self.profile.models.iter().flatten().any(|x| x.id == name && x.parent.is_some())
    }

    pub fn context_length(&self) -> Option<u64> {
        self.profile.models.iter().flatten().find_map(|model| model.max_model_len)
    }

    /// An old READ decode goes on with a leg that is closed, reads freed blocks and caches them.
    /// So each of its legs gets a cache of its own.
    pub fn may_cache_wrong_kv(&self) -> bool {
        let Registration { role, mode, .. } = self.registration;
        (role, mode) == (Role::Decode, Mode::Read) && !self.capabilities.clean_read_abort
    }

    /// Whether it can answer a request that has no transfer.
    pub fn serves_alone(&self) -> bool {
        self.capabilities.serves_plain(self.registration.role, self.registration.mode)
    }

    /// Whether one request can find the prefix of another there.
    pub fn caches_prefixes(&self) -> bool {
        !self.profile.capacity.is_prefix_caching_off && !self.may_cache_wrong_kv()
    }

    /// For how long a prefill keeps a hand-off, given the operator's `setting`.
    pub fn defer_timeout(&self, setting: Duration) -> Duration {
        match self.profile.flags.and_then(|flags| flags.defer_timeout) {
            Some(own) if setting < DEFAULT_DEFER_TIMEOUT => own.min(setting),
            Some(own) => own,
            // A read that comes too late gives wrong text, so no longer time is taken on trust.
            None if self.registration.mode == Mode::Read => setting.min(DEFAULT_DEFER_TIMEOUT),
            None => setting,
        }
    }

    /// About how many tokens one rank's prefix cache holds.
    pub fn cache_tokens(&self) -> Option<u64> {
        let KvCapacity { rank_tokens, block_tokens, .. } = self.profile.capacity;
        rank_tokens.or(block_tokens.map(|tokens| tokens / u64::from(self.ranks_a_server)))
    }

    /// Why no request can be sent here, whatever its partner.
    pub fn defect(&self) -> Option<&'static str> {
        let layout = &self.topology;
        let able = &self.capabilities;
        // A build that lists its nodes dials them, whatever its version.
        let dials_pods = able.multi_pod_dp || !self.registration.node_hosts.is_empty();
        if let Some(key) = self.profile.refused_key {
            Some(key.refusal())
        } else if !able.supported {
            Some("vLLM before 0.18 is not supported")
        } else if layout.dp_size() > 1 && layout.tp_size() > 1 && !able.dp_with_tp {
            Some("DP and TP together need vLLM 0.35; set --engine-version if this build has it")
        } else if !layout.fits_its_nodes() {
            Some("its hosts divide neither its DP size nor, with DP 1, its TP size")
        } else if layout.is_multi_pod() && !dials_pods {
            Some("DP over several hosts needs vLLM 0.28; set --engine-version if this build has it")
        } else {
            None
        }
    }

    /// A danger that the proxy cannot keep it from.
    pub fn hazard(&self) -> Option<&'static str> {
        let Registration { role, mode, .. } = self.registration;
        let able = &self.capabilities;
        match (role, mode) {
            _ if able.is_unknown_release => Some(
                "its vLLM is newer than any that this proxy was tested with; upgrade the proxy",
            ),
            (Role::Prefill, Mode::Write) if able.chunked_write_hangs => Some(
                "before vLLM 0.23, a WRITE prefill hangs for good on a prompt longer than its \
                 --max-num-batched-tokens; raise that to --max-model-len, or upgrade",
            ),
            (Role::Prefill, Mode::Read) if able.read_never_frees && self.version_known => Some(
                "before vLLM 0.23, a READ prefill never frees a block, and stops once it is full; \
                 upgrade, or use WRITE",
            ),
            _ => None,
        }
    }

    /// The notify port of every TP rank of a DP rank, if they are all known.
    pub fn notify_endpoints(&self, dp_rank: u32) -> Option<Vec<SocketAddr>> {
        if self.topology.is_multi_node_tp() {
            return None;
        }
        let host = self.node_address(self.topology.pod_of(dp_rank))?;
        let base = u32::from(self.registration.kv.notify.get());
        let endpoint = |offset: u32| Some(SocketAddr::new(host, (base + offset).try_into().ok()?));
        self.topology.port_offsets(dp_rank).map(endpoint).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn instance(
        number: u16,
        role: Role,
        version: &str,
        edit: impl Fn(&mut Registration),
    ) -> Instance {
        let mut registration = Registration {
            role,
            mode: Mode::Read,
            http: format!("127.0.0.1:{}", 8000 + number).parse().unwrap(),
            kv: "host:127.0.0.1,handshake:6300,notify:6400".parse().unwrap(),
            tp_size: 1,
            dp_size: 1,
            node_hosts: Vec::new(),
            legacy: false,
        };
        edit(&mut registration);
        let nodes = Topology::new(&registration, &[], &LearntNodes::default())
            .hosts()
            .iter()
            .map(Host::ip)
            .collect();
        let addresses = Addresses { http: ([127, 0, 0, 1], 8000 + number).into(), nodes };
        let profile = Profile {
            version: Some(version.into()),
            block_bytes: Some(4096),
            nodes: LearntNodes { dp_size_local: Some(registration.dp_size), others: Vec::new() },
            ..Profile::default()
        };
        Instance::new(InstanceId(number.into()), registration, None, addresses, profile, None)
    }

    #[test]
    fn notify_ports_count_from_the_pod() {
        let pods = instance(1, Role::Prefill, "0.35.0", |ping| {
            (ping.dp_size, ping.tp_size) = (4, 2);
            ping.node_hosts = ["127.0.0.1", "127.0.0.2"].map(|host| host.parse().unwrap()).into();
        });
        let expected = ["127.0.0.2:6402", "127.0.0.2:6403"].map(|x| x.parse().unwrap());
        assert_eq!(pods.notify_endpoints(3).unwrap(), expected);
    }
}
