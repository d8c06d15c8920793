//! Tells when a key file or a certificate has changed.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Config;

/// A hash of the files' contents. Kubernetes updates a mounted secret by swapping a link further
/// up its path, which leaves no event and no new time on the name that the settings have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(config: &Config) -> Self {
        let settings = &config.settings;
        let own = [
            &settings.api_key_file,
            &settings.admin_key_file,
            &settings.engine_api_key_file,
            &settings.tls_cert,
            &settings.tls_key,
        ];
        let tenants =
            config.tenants.iter().flat_map(|x| [&x.settings.key_file, &x.settings.second_key_file]);
        let mut hasher = DefaultHasher::new();
        // A pipe, such as a shell's `<(…)`, can be read only once.
        for path in own.into_iter().chain(tenants).flatten().filter(|path| path.is_file()) {
            std::fs::read(path).ok().hash(&mut hasher);
        }
        Self(hasher.finish())
    }
}
