//! The file that an output is written to until it is whole. A failure or a signal removes it.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, mem, ptr, thread};

use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tempfile::TempPath;

/// The command has one draft at a time. Dropping its path removes the file.
static PATH: Mutex<Option<TempPath>> = Mutex::new(None);

fn path() -> MutexGuard<'static, Option<TempPath>> {
    PATH.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Draft(File);

impl Draft {
    /// The draft lies beside its target, so that renaming it is atomic.
    pub(super) fn beside(target: &Path) -> io::Result<Self> {
        // A signal that comes while the file is made waits for this lock.
        let mut path = path();
        let draft = tempfile::Builder::new()
            // A search of the folder skips a name that starts with a dot.
            .prefix(".pinframe-")
            // The umask narrows these, as for any new file. The default is private to the owner.
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(target.parent().unwrap_or(Path::new(".")))?;
        let (file, made) = draft.into_parts();
        *path = Some(made);
        Ok(Self(file))
    }

    pub(super) fn file(&self) -> &File {
        &self.0
    }

    pub(super) fn replace(self, target: &Path) -> io::Result<()> {
        self.0.sync_all()?;
        let mut path = path();
        Ok(path.take().ok_or(io::ErrorKind::NotFound)?.persist(target)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        *path() = None;
    }
}

/// From here on, a signal that asks the process to end first removes the draft.
pub(super) fn remove_on_signal() -> io::Result<()> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGHUP].iter().filter(|it| !is_ignored(**it)))?;
    let watch = move || {
        for signal in signals.forever() {
            // The lock is held to the end, so that no other draft is made.
            let mut path = path();
            *path = None;
            let _ = emulate_default_handler(signal);
        }
    };
    thread::Builder::new().name("pinframe-signals".into()).spawn(watch).map(drop)
}

/// `nohup`, and a shell for its background jobs, ignore signals that must then not end the process.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`. Without a new action, the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
