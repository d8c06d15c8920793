//! Where the key that engines are sent comes from, which decides the cure when they refuse it.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeySource {
    EngineApiKey,
    ApiKey,
    OpenAiVariable,
    /// Every client is a tenant, and a tenant's key never reaches an engine.
    Nowhere,
}

impl KeySource {
    pub(super) fn refusal(self) -> &'static str {
        match self {
            Self::EngineApiKey => "the proxy's --engine-api-key gets 401",
            Self::ApiKey => "the proxy's --api-key, which engines are sent too, gets 401",
            Self::OpenAiVariable => "the proxy's OPENAI_API_KEY, which engines are sent, gets 401",
            Self::Nowhere => "the proxy has no key for engines, and gets 401",
        }
    }
}
