//! Writes the log from a thread of its own, so that a reader who stalls cannot stall serving.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;

const MOST_QUEUED_LINES: usize = 4096;
const FLUSH_TIME: Duration = Duration::from_secs(1);

pub struct LogWriter {
    lines: SyncSender<Vec<u8>>,
    unwritten: Arc<AtomicUsize>,
    dropped: Counter,
}

fn write_lines(lines: &Receiver<Vec<u8>>, unwritten: &AtomicUsize, dropped: &Counter) {
    let mut reported = 0;
    for line in lines {
        if io::stdout().write_all(&line).is_err() {
            dropped.inc();
            // A warning of it would fail in the same way.
            reported += 1;
        }
        let caught_up = unwritten.fetch_sub(1, Ordering::AcqRel) == 1;
        let unreported = dropped.get() - reported;
        if caught_up && unreported > 0 {
            reported += unreported;
            tracing::warn!("dropped {unreported} log lines: standard output was not being read");
        }
    }
}

impl LogWriter {
    pub fn start(dropped: Counter) -> io::Result<Arc<Self>> {
        let (lines, receiver) = mpsc::sync_channel(MOST_QUEUED_LINES);
        let writer = Self { lines, unwritten: Arc::default(), dropped: dropped.clone() };
        let unwritten = writer.unwritten.clone();
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || write_lines(&receiver, &unwritten, &dropped))?;
        Ok(Arc::new(writer))
    }

    /// Gives the queued lines a moment to be written.
    pub fn finish(&self) {
        let began = Instant::now();
        while self.unwritten.load(Ordering::Acquire) > 0 && began.elapsed() < FLUSH_TIME {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The subscriber writes each line in one call.
impl Write for &LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, Ordering::AcqRel);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.unwritten.fetch_sub(1, Ordering::AcqRel);
            self.dropped.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
