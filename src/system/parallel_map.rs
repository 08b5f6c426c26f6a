//! Spreading one job's work over the idle threads of its rayon pool.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

/// Maps `0..count` in order, or gives one of the errors. This thread works too, so it needs no other to be free. Unlike
/// `par_iter`, it starts none of the pool's other jobs while it waits.
pub(crate) fn map_with_idle_threads<T: Send + 'static, E: Send + 'static>(
    count: usize,
    map: impl Fn(usize) -> Result<T, E> + Send + Sync + 'static,
) -> Result<Vec<T>, E> {
    let (map, next) = (Arc::new(map), Arc::new(AtomicUsize::new(0)));
    let (sender, outcomes) = mpsc::channel();
    let work = move || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < count
        {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| map(index)));
            if !matches!(outcome, Ok(Ok(_))) {
                next.store(count, Ordering::Relaxed);
            }
            let _ = sender.send((index, outcome));
        }
    };
    for _ in 1..count.min(rayon::current_num_threads()) {
        rayon::spawn(work.clone());
    }
    work();
    let mut values = Vec::with_capacity(count);
    for (index, outcome) in outcomes.iter().take(count) {
        values.push((index, outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?));
    }
    values.sort_unstable_by_key(|&(index, _)| index);
    Ok(values.into_iter().map(|(_, value)| value).collect())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::system::reader_threads;

    #[test]
    fn idle_threads_help_and_the_values_keep_their_order() {
        let all_three = Barrier::new(3);
        let square = move |index: usize| {
            if index < 3 {
                all_three.wait();
            }
            Ok::<_, ()>(index * index)
        };
        let squares = reader_threads(3).unwrap().install(|| map_with_idle_threads(100, square));
        assert!(squares.unwrap().into_iter().eq((0..100).map(|index| index * index)));
    }

    #[test]
    fn an_error_or_a_panic_reaches_the_caller_and_ends_the_work() {
        let threads = reader_threads(1).unwrap();
        let fail = |index| {
            assert!(index <= 5);
            if index == 5 { Err(index) } else { Ok(()) }
        };
        assert_eq!(threads.install(|| map_with_idle_threads(100, fail)), Err(5));
        let panics = |index| -> Result<(), ()> { panic!("at {index}") };
        let outcome = reader_threads(3)
            .unwrap()
            .install(|| panic::catch_unwind(|| map_with_idle_threads(100, panics)));
        assert!(outcome.is_err());
    }
}
