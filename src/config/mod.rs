//! Settings, from flags, variables and a TOML file.
//!
//! [`Settings`] defines each one. The command line is parsed once, into [`ConfigSources`], whose
//! `load` gives a [`Config`] as often as it is asked.

mod checked;
mod error;
mod file;
mod fingerprint;
mod instances;
mod live;
mod mistake;
mod notes;
#[cfg(test)]
mod reference;
mod reloadable;
mod router;
mod settings;
mod show;
mod sources;
mod stray_variables;
mod tenant;
mod text;
mod values;
mod variables;

use checked::VLLM_ROUTER_HOST;
pub use checked::{Config, DEFAULT_PORT};
pub use error::ConfigError;
pub use fingerprint::Fingerprint;
pub use live::LiveConfig;
pub use router::{RouterError, RouterLine};
pub use settings::{LogFormat, Settings};
pub use sources::ConfigSources;
pub use tenant::Tenant;
pub use values::Secret;
pub use variables::{refuse_empty_security_variables, with_variables};
