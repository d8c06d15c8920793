//! Continues a stream on another engine, so that its client sees one answer.
//!
//! vLLM cannot resume a request. A *continuation* is a new one, whose prompt is the old prompt's
//! token ids and those of the output so far. The *cut* is where that output ends. In order:
//!
//! 1. `terms` says whether a request can be continued exactly.
//! 2. `transcript` reads each chunk on its way to the client, and keeps its ids.
//! 3. `cut` chooses the cut, and checks the continuation's first output.
//! 4. `openai::continuation` makes the new request, and `splice` edits its chunks to follow on.

mod causes;
mod chunk;

mod cut;
mod splice;
mod stops;
mod terms;
#[cfg(test)]
mod tests;
mod transcript;

pub use causes::{ResumeCause, ResumeRefusal};

pub use cut::Cut;
pub(super) use terms::Continued;
pub use terms::Terms;
pub use transcript::{Relayed, Transcript};
