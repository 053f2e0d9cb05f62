//! Independent pieces of work on all the cores that the process may use.
//!
//! Threads are scoped, so none outlives a call and the process may fork afterwards. Results come back in the order of
//! the items, so a plan is the same on any number of threads as long as no item looks at how far another has got.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

thread_local! {
    static LIMIT: Cell<Option<NonZeroUsize>> = const { Cell::new(None) };
}

/// The most threads for work that this thread starts, if that has been limited.
pub fn limit() -> Option<NonZeroUsize> {
    LIMIT.get()
}

/// Sets [`limit`], for a caller that keeps the other cores busy by itself.
pub fn set_limit(threads: Option<NonZeroUsize>) {
    LIMIT.set(threads);
}

/// This thread's limit, or else the cores that affinity and quotas allow, up to `LOADMASTER_THREADS`.
pub fn threads() -> usize {
    let allowed = || {
        let cores = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let wanted = std::env::var("LOADMASTER_THREADS").ok().and_then(|text| text.trim().parse().ok());
        wanted.unwrap_or(cores).min(cores)
    };
    limit().unwrap_or_else(allowed).get()
}

/// `work` of each item, in their order. Starting a thread takes about 50 µs, so an item should take far longer.
///
/// Items are begun in order: put the longest first. Maps within `work` share the threads that this one leaves over.
pub fn map<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let items: Vec<T> = items.into_iter().collect();
    let threads = if items.len() > 1 { threads() } else { 1 };
    let workers = threads.min(items.len());
    if workers <= 1 {
        return items.into_iter().map(work).collect();
    }
    let queue = Mutex::new(items.into_iter().enumerate());
    let drain = || {
        let outer = LIMIT.replace(NonZeroUsize::new(threads / workers));
        let next = || queue.lock().ok()?.next();
        let done: Vec<(usize, R)> = std::iter::from_fn(next).map(|(at, item)| (at, work(item))).collect();
        LIMIT.set(outer);
        done
    };
    let mut done = thread::scope(|scope| {
        // Where the system refuses a thread, the others do its share.
        let helpers: Vec<_> =
            (1..workers).filter_map(|_| thread::Builder::new().spawn_scoped(scope, drain).ok()).collect();
        let mut done = drain();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        done
    });
    done.sort_unstable_by_key(|&(at, _)| at);
    done.into_iter().map(|(_, result)| result).collect()
}

/// [`map`] for work that can fail.
///
/// # Errors
/// That of the first item that has one. All items are run.
pub fn try_map<T: Send, R: Send, E: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    map(items, work).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn results_keep_their_order_on_any_number_of_threads() {
        for count in [1, 2, 7] {
            set_limit(NonZeroUsize::new(count));
            assert!(map(0..1000_u64, |item| item * item).into_iter().eq((0..1000).map(|item| item * item)));
            assert_eq!(try_map(0..50, |item| if item % 7 == 6 { Err(item) } else { Ok(()) }), Err(6));
            assert_eq!(threads(), count);
        }
    }

    #[test]
    fn items_run_at_once_and_share_the_threads() {
        set_limit(NonZeroUsize::new(7));
        let all_running = Barrier::new(3);
        let shares = map(0..3, |_| {
            all_running.wait();
            threads()
        });
        assert_eq!(shares, [2, 2, 2]);
    }
}
