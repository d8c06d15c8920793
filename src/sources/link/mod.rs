//! Carries hints between replicas, over the discovery port. `docs/design/protocol.md` describes it.
//!
//! A replica greets each peer a few times a second. One that is not up to date answers so, is sent
//! a recap, and from then on gets the news. Nothing ever waits for a peer.

mod peer;
mod receiver;
mod sender;
mod shared;
pub mod wire;

pub use receiver::HintReceiver;
pub use sender::start;
pub use shared::ReplicaLink;
