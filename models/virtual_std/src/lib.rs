//! The standard library, with shuttle's threads and a virtual clock.

pub mod clock;

pub use std::*;

pub mod time {
    pub use std::time::Duration;

    pub use crate::clock::Instant;
}

pub mod thread {
    use std::time::Duration;

    pub use shuttle::thread::*;

    use crate::clock::{Alarm, Instant};

    pub fn park_timeout(most: Duration) {
        let me = current();
        let _alarm = Alarm::set(Instant::now() + most, move || me.unpark());
        park();
    }
}
