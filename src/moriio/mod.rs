//! The MoRIIO wire contract, with no I/O. `docs/design/protocol.md` describes it.

mod address;
mod capabilities;
mod frames;
mod handoff;
mod ids;
mod params;
mod ping;
mod topology;

pub use address::{Expected, Host, HttpAddress, KvAddress, port};
pub use capabilities::{Capabilities, FrontEnd, Versions};
pub use frames::{ASK_FOR_LAYOUT, block_bytes_in, release_frame, write_failed_frame};
pub use handoff::{DEFAULT_DEFER_TIMEOUT, Handoff, HandoffError};
pub use ids::{Nonce, RequestId, TransferId};
pub use params::{TransferSide, decode_params, prefill_params};
pub use ping::{MAX_NODES, Mode, PingError, Registration, Role, parallel_size, parse_ping};
pub use topology::{LearntNodes, Topology};
