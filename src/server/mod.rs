//! The HTTP side: listeners, routes, authentication and shutdown.

mod adapters;
mod admin;
mod auth;
mod body;
mod client;
mod findings;

mod fleet_events;
mod generate;
mod headers;
mod keep_alive;
pub mod listener;
mod metrics;
mod passthrough;
mod priority;
mod report;
mod requests;
mod respond;
pub mod routes;
pub mod shutdown;
mod state;
mod status;
mod threads;
pub mod tls;
mod token_limits;
mod unknown_route;

pub use admin::{HANDOFF_HEADER, PIN_HEADER};
pub use report::{DEFAULT_WINDOW_SECS, sample_fleet};
pub use requests::{DEFAULT_LIMIT, RequestList, RequestLists};
pub use state::Server;
pub use status::{Status, WorkerStatus};
pub use threads::Threads;

/// The shape that served a request.
const SERVED_BY_HEADER: &str = "x-moriio-proxy-served-by";
