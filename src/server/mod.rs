//! The HTTP side: listeners, routes, authentication and shutdown.

mod adapters;
mod admin;
mod auth;
mod body;
mod generate;
mod headers;
mod keep_alive;
mod listener;
mod passthrough;
mod proxy;
mod respond;
mod routes;
mod shutdown;
mod status;
mod threads;
mod tls;

pub use admin::{HANDOFF_HEADER, PIN_HEADER};
pub use body::{BufferBudget, Reservation};
pub use proxy::Proxy;
pub use status::{Status, WorkerStatus};
