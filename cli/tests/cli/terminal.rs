//! Runs the command as a person at a terminal does.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

pub(crate) const ERASE_LINE: &str = "\x1b[2K";

/// Returns what a successful run writes on the terminal, escapes included.
pub(crate) fn standard_error_on_a_terminal(mut command: Command) -> String {
    let (mut screen, terminal) = open_terminal();
    command.env("TERM", "xterm").env_remove("NO_COLOR").stdout(Stdio::null()).stderr(terminal);
    let mut child = command.spawn().expect("the command should start");
    // Reading ends, with an error, once nobody else holds the terminal.
    drop(command);
    let mut shown = Vec::new();
    let _ = screen.read_to_end(&mut shown);
    let shown = String::from_utf8(shown).unwrap();
    assert!(child.wait().unwrap().success(), "{shown:?}");
    shown
}

fn open_terminal() -> (File, File) {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: it writes the two integers, and takes null for the rest.
    let status = unsafe { libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    // SAFETY: both are open, and nothing else owns them.
    unsafe { (File::from_raw_fd(screen), File::from_raw_fd(terminal)) }
}
