//! How an instance's ranks are spread over its nodes, as far as that is known.

use super::address::Host;
use super::ping::Registration;

/// What an engine has shown of its DP nodes. Its ping names only the head.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LearntNodes {
    pub dp_size_local: Option<u32>,
    /// Those after the head, in rank order, up to the first that is unknown.
    pub others: Vec<Host>,
}

impl LearntNodes {
    /// From the host of each DP rank. `None` unless they are several nodes of equal size, of which
    /// `head` is the first: anything else may be the address of a collector of events.
    pub fn of_ranks(hosts: &[Host], head: &Host) -> Option<Self> {
        let nodes: Vec<_> = hosts.chunk_by(|a, b| a == b).collect();
        let [first, others @ ..] = &nodes[..] else { return None };
        let is_even = others.iter().all(|node| node.len() == first.len());
        (first[0] == *head && !others.is_empty() && is_even).then(|| Self {
            dp_size_local: Some(first.len() as u32),
            others: others.iter().map(|node| node[0].clone()).collect(),
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    /// The nodes that are known. Never empty, and in rank order.
    hosts: Vec<Host>,
    /// The hosts came from the operator or the ping, and so beat all that is learnt.
    declared: bool,
    tp_size: u32,
    dp_size: u32,
    dp_size_local: Option<u32>,
}

impl Topology {
    /// `configured` is the operator's list of hosts, which may be empty.
    pub fn new(registration: &Registration, configured: &[Host], learnt: &LearntNodes) -> Self {
        let Registration { kv, node_hosts, tp_size, dp_size, .. } = registration;
        let dp_size_local = learnt.dp_size_local.or((*dp_size == 1).then_some(1));
        let this = Self {
            hosts: std::iter::once(&kv.host).chain(&learnt.others).cloned().collect(),
            declared: false,
            tp_size: *tp_size,
            dp_size: *dp_size,
            dp_size_local: dp_size_local.map(|local| local.clamp(1, *dp_size)),
        };
        let listed = [configured, node_hosts].into_iter().find(|x| !x.is_empty());
        listed.map(|hosts| Self { declared: true, ..this.on(hosts) }).unwrap_or(this)
    }

    /// With equal shares of the DP ranks on these hosts, or all of them if it is TP that spans them.
    fn on(&self, hosts: &[Host]) -> Self {
        let nodes = hosts.len() as u32;
        let local = self.dp_size / if self.dp_size.is_multiple_of(nodes) { nodes } else { 1 };
        Self { hosts: hosts.to_vec(), dp_size_local: Some(local), ..*self }
    }

    /// This layout with the hosts that prefill echoed, if they add anything.
    pub(super) fn with_echoed(&self, hosts: &[Host]) -> Option<Self> {
        (!self.declared && !hosts.is_empty() && hosts != self.hosts).then(|| self.on(hosts))
    }

    /// One pod of `dp_size` ranks, as if it were a whole instance.
    pub(super) fn single_pod(&self, host: Host, dp_size: u32) -> Self {
        Self { hosts: vec![host], dp_size, dp_size_local: Some(dp_size), ..*self }
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    pub fn is_declared(&self) -> bool {
        self.declared
    }

    pub fn tp_size(&self) -> u32 {
        self.tp_size
    }

    pub fn dp_size(&self) -> u32 {
        self.dp_size
    }

    /// How many it has, known or not.
    pub fn nodes(&self) -> Option<u32> {
        Some(self.dp_size.div_ceil(self.dp_size_local?).max(self.hosts.len() as u32))
    }

    /// The DP ranks that each node is known to have. The head has the first, whatever else.
    pub fn dp_size_local(&self) -> u32 {
        self.dp_size_local.unwrap_or(1)
    }

    /// How many DP ranks, from the first, are on nodes that are known.
    pub fn located_ranks(&self) -> u32 {
        self.dp_size.min(self.dp_size_local() * self.hosts.len() as u32)
    }

    pub fn is_complete(&self) -> bool {
        self.located_ranks() == self.dp_size
    }

    pub fn is_multi_pod(&self) -> bool {
        self.hosts.len() > 1 && self.dp_size_local() < self.dp_size
    }

    pub fn is_multi_node_tp(&self) -> bool {
        self.hosts.len() > 1 && !self.is_multi_pod()
    }

    /// False when neither DP nor TP divides evenly over the nodes, as no connector can dial that.
    pub fn fits_its_nodes(&self) -> bool {
        !self.is_multi_node_tp()
            || (self.dp_size == 1 && self.tp_size.is_multiple_of(self.hosts.len() as u32))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_equal_nodes_that_start_with_the_head_are_learnt() {
        let host = |number: u8| format!("127.0.0.{number}").parse::<Host>().unwrap();
        let learn = |numbers: [u8; 4]| LearntNodes::of_ranks(&numbers.map(host), &host(1));
        let two = LearntNodes { dp_size_local: Some(2), others: vec![host(2)] };
        assert_eq!(learn([1, 1, 2, 2]), Some(two));
        assert_eq!([[1; 4], [2, 2, 3, 3], [1, 2, 2, 2]].map(learn), [None, None, None]);
    }
}
