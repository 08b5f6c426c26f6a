//! The least that drives many futures from one thread.

use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

struct Task {
    index: usize,
    woken: mpsc::Sender<usize>,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        // A late wake-up finds nobody listening.
        let _ = self.woken.send(self.index);
    }
}

/// Polls each future at the start and whenever it is woken, and sleeps between. The outputs are in
/// the futures' order.
pub(super) fn run_all<F: Future>(futures: impl Iterator<Item = F>) -> Vec<F::Output> {
    let (woken, ready) = mpsc::channel();
    let start = |(index, future)| {
        let waker = Waker::from(Arc::new(Task { index, woken: woken.clone() }));
        waker.wake_by_ref();
        (Box::pin(future), waker, None)
    };
    let mut tasks: Vec<_> = futures.enumerate().map(start).collect();
    let mut pending = tasks.len();
    while pending > 0 {
        let (future, waker, output) = &mut tasks[ready.recv().expect("`woken` is alive")];
        if output.is_none()
            && let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(waker))
        {
            *output = Some(value);
            pending -= 1;
        }
    }
    tasks.into_iter().filter_map(|(.., output)| output).collect()
}
