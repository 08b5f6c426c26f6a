//! Keeps panics out of the command's messages. The decoders of other crates panic at some damaged
//! files, and Polars at some types, and each such panic becomes an error of one line.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::thread;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The name of the loader's threads, which turn a decoder's panic into an error themselves.
const READER: &str = "pinframe-read";

/// Runs `work`. If it panics, this returns `None` and prints nothing.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !CATCHING.get() && thread::current().name() != Some(READER) {
                report(panic);
            }
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(was_catching);
    outcome.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_none() {
        assert_eq!(catch_panic(|| 1), Some(1));
        assert_eq!(catch_panic(|| panic!("damaged")), None::<()>);
        assert!(!CATCHING.get());
    }
}
