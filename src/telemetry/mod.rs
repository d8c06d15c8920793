//! Logs, metrics and spans. None of them ever holds a prompt or a key.

mod failures;
mod recorder;

mod logging;
mod metrics;
mod observation;
mod outcome;
mod record;
mod refused_keys;
mod request_log;
mod series;
mod spans;
mod stages;
mod tenants;
mod trace;

pub use logging::{ANNOUNCE, LogLevel, log_state_change, start_logging};
pub use metrics::PREFIX;
pub use observation::Observation;
pub use outcome::Outcome;
pub use record::{RUNNING, RequestRecord};
pub use recorder::Telemetry;
pub use series::add;
pub use spans::LegSpan;
pub use tenants::TenantStatus;
pub use trace::RequestTrace;
