//! Restores the state at the start, and from then on keeps the file up to date.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::file::{self, SavedState};
use crate::placement::{LiveFleet, Placer};
use crate::schedule::Event;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// For what changes with no event, and for a write that has failed.
const SAVE_EVERY: Duration = Duration::from_secs(10);
/// A disk that hangs must not hold up a drain, or the exit.
const WAIT_FOR_DISK: Duration = Duration::from_secs(2);

pub struct Keeper {
    path: PathBuf,
    fleet: Arc<LiveFleet>,
    placer: Arc<Placer>,
    /// What was wrong with the file that was found.
    damage: Option<String>,
    /// False if that file could not be moved out of the way.
    may_write: bool,
    /// What the file holds. Its lock is held while it is replaced.
    written: Mutex<Option<SavedState>>,
    write_error: Mutex<Option<String>>,
}

/// Keeps a file that could not be used, beside any from before. Returns its new path.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let since_1970 = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let aside = path.with_extension(format!("unused-{}", since_1970.as_millis()));
    fs::rename(path, &aside).map(|()| aside)
}

impl Keeper {
    /// It must come before the first instance registers. Nothing is written until `start`.
    pub fn restore(path: PathBuf, fleet: Arc<LiveFleet>, placer: Arc<Placer>) -> Arc<Self> {
        let (mut damage, mut may_write) = (None, true);
        match file::read(&path) {
            Ok(SavedState { drains, pairs }) => {
                fleet.restore_drains(drains);
                placer.apply(Event::Restored(pairs));
            }
            Err(error) => {
                let aside = set_aside(&path);
                may_write = aside.is_ok();
                let fate = aside.map_or_else(
                    |_| "Nothing is saved until it is removed and the proxy restarts".into(),
                    |aside| format!("It is now {}", aside.display()),
                );
                let line = format!(
                    "the state file {} {error}. Its drains and failed pairs are not known. {fate}",
                    path.display()
                );
                tracing::warn!("{line}");
                damage = Some(line);
            }
        }
        let (written, write_error) = Default::default();
        Arc::new(Self { path, fleet, placer, damage, may_write, written, write_error })
    }

    /// It has a thread of its own, as a file on a network mount can block for long.
    pub fn start(self: Arc<Self>) -> io::Result<()> {
        std::thread::Builder::new().name("state".into()).spawn(move || self.run()).map(drop)
    }

    fn run(&self) {
        let mut last = None;
        let mut due = Instant::now();
        loop {
            let now = Instant::now();
            if self
                .placer
                .read(|scheduler| scheduler.health().pairs().lives().restored_another_fleet(now))
            {
                self.drop_restored_drains();
            }
            let drains = self.fleet.read(|fleet| fleet.saved_drains(now));
            let current = Some((self.placer.read(|x| x.health().pairs().revision()), drains));
            if current != last || now >= due {
                self.save();
                (last, due) = (current, now + SAVE_EVERY);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    fn drop_restored_drains(&self) {
        for drain in self.fleet.restored_drains() {
            tracing::info!(
                "the state file's drain of {} is dropped, as every engine has restarted since",
                drain.address
            );
            self.fleet.undo_restored_drain(&drain.address);
        }
    }

    fn save(&self) {
        let mut written = self.written.lock();
        let drains = self.fleet.read(|fleet| fleet.saved_drains(Instant::now()));
        let state = SavedState { drains, pairs: self.placer.read(|x| x.health().pairs().saved()) };
        if !self.may_write || written.as_ref() == Some(&state) {
            return;
        }
        let error = file::write(&self.path, &state).err().map(|error| {
            format!(
                "the state file {} cannot be written: {error}. Drains and failed pairs will not \
                 outlast this process; set --state-dir to a folder that it can write",
                self.path.display()
            )
        });
        *written = error.is_none().then_some(state);
        let earlier = std::mem::replace(&mut *self.write_error.lock(), error.clone());
        if let (None, Some(line)) = (earlier, error) {
            tracing::warn!("{line}");
        }
    }

    /// Returns once the file holds all that is known now.
    pub async fn flush(self: &Arc<Self>) {
        let keeper = self.clone();
        let saved = tokio::task::spawn_blocking(move || keeper.save());
        let _ = tokio::time::timeout(WAIT_FOR_DISK, saved).await;
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.damage.clone().into_iter().chain(self.write_error.lock().clone())
    }
}
