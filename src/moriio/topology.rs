//! How an instance's ranks are spread over its nodes.

use super::{Host, Registration};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// Never empty, in rank order.
    hosts: Vec<Host>,
    /// The hosts came from the operator or the ping, and so beat prefill's echo.
    declared: bool,
    tp_size: u32,
    dp_size: u32,
}

impl Topology {
    /// `configured` is the operator's list of hosts, which may be empty.
    pub fn new(registration: &Registration, configured: &[Host]) -> Self {
        let listed = [configured, &registration.node_hosts].into_iter().find(|x| !x.is_empty());
        Self {
            hosts: listed.map_or_else(|| vec![registration.kv.host.clone()], <[Host]>::to_vec),
            declared: listed.is_some(),
            tp_size: registration.tp_size,
            dp_size: registration.dp_size,
        }
    }

    /// This layout with the hosts that prefill echoed, if they add anything.
    pub(super) fn with_echoed(&self, hosts: &[Host]) -> Option<Self> {
        let adds = !self.declared && !hosts.is_empty() && hosts != self.hosts;
        adds.then(|| Self { hosts: hosts.to_vec(), ..self.clone() })
    }

    /// One pod of `dp_size` ranks, as if it were a whole instance.
    pub(super) fn single_pod(&self, host: Host, dp_size: u32) -> Self {
        Self { hosts: vec![host], dp_size, ..self.clone() }
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    pub fn tp_size(&self) -> u32 {
        self.tp_size
    }

    pub fn dp_size(&self) -> u32 {
        self.dp_size
    }

    fn nodes(&self) -> u32 {
        self.hosts.len() as u32
    }

    /// DP ranks on each node, or all of them when it is TP that spans the nodes.
    pub fn dp_size_local(&self) -> u32 {
        match self.dp_size.is_multiple_of(self.nodes()) {
            true => self.dp_size / self.nodes(),
            false => self.dp_size,
        }
    }

    pub fn is_multi_pod(&self) -> bool {
        self.dp_size_local() < self.dp_size
    }

    pub fn is_multi_node_tp(&self) -> bool {
        self.nodes() > 1 && !self.is_multi_pod()
    }

    /// False when neither DP nor TP divides evenly over the nodes, as no connector can dial that.
    pub fn fits_its_nodes(&self) -> bool {
        !self.is_multi_node_tp() || (self.dp_size == 1 && self.tp_size.is_multiple_of(self.nodes()))
    }

    /// The index in `hosts` of the pod that has a DP rank.
    pub fn pod_of(&self, dp_rank: u32) -> usize {
        (dp_rank / self.dp_size_local()) as usize
    }

    /// What each TP rank of a DP rank adds to the base ports.
    pub fn port_offsets(&self, dp_rank: u32) -> std::ops::Range<u32> {
        let first = dp_rank % self.dp_size_local() * self.tp_size;
        first..first + self.tp_size
    }
}
