//! The serving threads. A connection stays on one, with its legs, so a token wakes no other thread.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};

use crate::upstream::close_idle_connections;

const MOST_BY_DEFAULT: usize = 16;
const TIDY_EVERY: Duration = Duration::from_secs(1);

async fn tidy() {
    loop {
        tokio::time::sleep(TIDY_EVERY).await;
        close_idle_connections();
        // The allocator returns freed memory only as it allocates, so never once the proxy is idle.
        mimalloc::collect(false);
    }
}

struct Thread {
    runtime: Handle,
    /// Each of its connections holds a clone.
    connections: Arc<()>,
}

pub struct Threads(Vec<Thread>);

impl Threads {
    pub fn start(count: Option<u16>) -> io::Result<Self> {
        // The proxy usually shares its node with an engine.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = count.map_or((cores / 2).clamp(1, MOST_BY_DEFAULT), usize::from);
        let start = |number| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let thread = Thread { runtime: runtime.handle().clone(), connections: Arc::new(()) };
            let name = format!("serve-{number}");
            std::thread::Builder::new().name(name).spawn(move || runtime.block_on(tidy()))?;
            Ok(thread)
        };
        (0..count).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Runs a connection on the thread that has fewest.
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        connection: impl FnOnce(Arc<()>) -> F,
    ) {
        if let Some(thread) = self.0.iter().min_by_key(|x| Arc::strong_count(&x.connections)) {
            thread.runtime.spawn(connection(thread.connections.clone()));
        }
    }
}
