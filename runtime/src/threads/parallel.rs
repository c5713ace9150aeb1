//! Spreads a computation over the cores.

use std::{
    panic::resume_unwind,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

/// Less work than this is not worth starting a thread for.
const BYTES_PER_THREAD: usize = 2 << 20;
const MAX_THREADS: usize = 8;

/// Maps `items`, which are `bytes` of work in all, on as many threads as that is worth.
///
/// It blocks until all are done, and gives the outputs in order, or the first item's error.
pub fn in_parallel<I: Sync, T: Send, E: Send>(
    items: &[I],
    bytes: usize,
    work: impl Fn(&I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let wanted = (bytes / BYTES_PER_THREAD).min(MAX_THREADS).min(items.len());
    if wanted < 2 {
        return items.iter().map(work).collect();
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);

    // Each thread takes the next item until none is left.
    let next = AtomicUsize::new(0);
    let drain = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Relaxed);
            match items.get(index) {
                Some(item) => done.push((index, work(item))),
                None => return done,
            }
        }
    };

    let mut done = thread::scope(|scope| {
        // A thread that can't start leaves its share to the others.
        let helpers: Vec<_> = (1..wanted.min(cores))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, drain).ok())
            .collect();

        let mut done = drain();
        for helper in helpers {
            match helper.join() {
                Ok(theirs) => done.extend(theirs),
                Err(panic) => resume_unwind(panic),
            }
        }
        done
    });

    done.sort_unstable_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}
