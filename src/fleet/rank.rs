//! One DP rank of one instance.

use std::fmt;
use std::sync::Arc;

use super::{Instance, InstanceId};

#[derive(Debug, Clone)]
pub struct RankRef {
    pub instance: Arc<Instance>,
    pub rank: u32,
}

/// It is never used for another rank, even at the same address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankId {
    pub instance: InstanceId,
    pub rank: u32,
}

impl RankRef {
    pub fn id(&self) -> RankId {
        RankId { instance: self.instance.id, rank: self.rank }
    }
}

impl fmt::Display for RankRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = self.instance.registration.role.name();
        write!(f, "{role} {} rank {}", self.instance.name(), self.rank)
    }
}
