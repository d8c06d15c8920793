//! Messages for a connector's ports. One that it does not know ends its listener for good,
//! so each is built only for a version that is known to take it.

use serde_json::json;

use super::{Capabilities, TransferId};

/// Tells prefill that no decode will collect a transfer.
pub fn release_frame(prefill: &Capabilities, transfer: TransferId) -> Option<Vec<u8>> {
    let id = transfer.to_string();
    if prefill.release_message {
        let message = json!({"type": "release", "transfer_id": id, "consumer_tp_size": 1});
        return rmp_serde::to_vec(&message).ok();
    }
    prefill.release_by_id.then(|| id.into_bytes())
}

/// Tells decode that the KV it waits for will never be written.
pub fn write_failed_frame(decode: &Capabilities, transfer: TransferId) -> Option<Vec<u8>> {
    let message = json!({"type": "write_failed", "transfer_id": transfer.to_string()});
    decode.write_failed_message.then(|| rmp_serde::to_vec(&message).ok())?
}

/// For the handshake port, as the only frame from a DEALER. The listener keeps nothing of it.
pub const ASK_FOR_LAYOUT: &[u8] = b"get_meta_msg";

/// The size of one block of one layer on one TP rank, from the first reply to `ASK_FOR_LAYOUT`.
pub fn block_bytes_in(reply: &[u8]) -> Option<u64> {
    #[derive(serde::Deserialize)]
    struct Metadata {
        block_len: u64,
    }
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(reply);
    deserializer.set_max_depth(16);
    serde::Deserialize::deserialize(&mut deserializer).ok().map(|x: Metadata| x.block_len)
}
